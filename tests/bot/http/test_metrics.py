from datetime import timedelta

from prometheus_client.parser import text_string_to_metric_families

from crewboard.models.messages import outbox
from crewboard.models.tables.messages import MessagePurpose, OutboxMessage


def scrape_metrics(client):
    families = text_string_to_metric_families(client.send_request("GET", "/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_require_token(board):
    assert board.http.get(f"{board.url}/metrics").status_code == 401


def test_metrics_report_counts_and_caps(board):
    board.owner("add", title="One")
    samples = scrape_metrics(board.add_agent("prometheus"))
    assert (samples["crewboard_slices", "pending"], samples["crewboard_slices", "review"]) == (1, 0)
    assert (samples["crewboard_spend_usd",], samples["crewboard_spend_cap_usd",]) == (0, 25)
    assert samples["crewboard_process_leads", board.name] == 1
    assert samples["crewboard_pass_lateness_seconds", "evening"] == 0


def test_metrics_report_pass_lateness_and_outbox_age(board):
    board.wait_until_idle()
    board.run_coroutine(board.services.supervisor.stop("schedule", "outbox"))
    message = {
        "chat_id": outbox.CONSOLE.chat_id,
        "purpose": MessagePurpose.NOTIFICATION,
        "template": "non_member",
        "data": {},
    }
    board.write_store(lambda tx: tx.insert_row(OutboxMessage, created_at=tx.now, **message))
    board.clock.set_time(board.clock.time + timedelta(hours=11))
    samples = scrape_metrics(board.owner)
    assert round(samples["crewboard_outbox_age_seconds",]) == 11 * 3600
    assert round(samples["crewboard_pass_lateness_seconds", "evening"]) == 3630
