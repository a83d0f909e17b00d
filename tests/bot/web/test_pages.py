import json
import re

from tests.support import plans
from tests.support.jobs import JobBarrier, enqueue_job, run_job
from tests.support.repos import Repo, submit_slice
from tests.support.scripted_agents import ScriptedAgent, build_json_command, wait_for_status
from tests.support.web_client import WebClient, extract_text, parse_buttons

MARKUP = "<img src=x onerror=alert(1)>\"'&amp; {{ 7*7 }} /cancel_1"


def test_board_page_shows_each_status_and_emits_change_event(board, owner):
    worker = board.add_agent("coder")
    for title in ("Waiting", "Held", "Reported", "Done"):
        board.owner("add", title=title)
    plans.finish_slice(board, worker, 4)
    worker("claim", id=2)
    worker("claim", id=3)
    with owner.open_event_stream("/live") as events:
        next(events)
        worker("report", id=3, evidence="It works")
        assert next(events)["event"] == "changed"
    assert (
        "To do 1 Waiting #1 In progress 1 Held #2 coder In review 1 Reported #3 coder "
        "Completed 1 Done #4 coder verified 1 completed in two weeks"
    ) in extract_text(owner.get_page("/"))
    assert "Tasks 1" in extract_text(owner.get_page("/tasks?search=held&status="))
    assert "Tasks 2" in extract_text(owner.get_page("/tasks?status=review,completed"))


def test_task_page_shows_attempts_evidence_and_check_results(new_board, tmp_path):
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    board = new_board(projects=repo.build_settings())
    worker = board.add_agent("coder")
    submit_slice(board, worker, repo.create_detached_commits({"wrong": "1\n"}), proves=["cat right"])
    worker("report", id=1, evidence="Now it is right.", commit=repo.create_detached_commits({"right": "1\n"}))
    wait_for_status(worker, 1, "completed")
    latest, first = extract_text(WebClient.create_signed_in(board.owner).get_page("/tasks/1")).split(
        "Attempt 1"
    )
    assert "Evidence Now it is right. Proof 1 file, +1 −0: right" in latest
    assert "holds proves cat right fails on the base, as it must" in latest
    assert "Landed as" in latest
    assert "does not hold proves cat right fails on the work" in first
    assert "No such file" in first


def test_plan_graph_places_each_slice_below_its_prerequisites(board, owner):
    after = {"a": [], "b": ["a"], "c": ["a"], "d": ["a", "b", "c"]}
    plans.add_plan(board, "api", *({"key": key, "title": key, "after": keys} for key, keys in after.items()))
    page = owner.get_page("/plans/api")
    a, b, c, d = ((float(x), float(y)) for x, y in re.findall(r'<svg x="([\d.]+)" y="([\d.]+)"', page))
    assert a[1] < b[1] == c[1] < d[1]
    assert abs(b[0] - c[0]) > 164
    assert page.count('class="arrow"') == owner.get_page("/tasks/1").count('class="arrow"') == 5


def test_page_buttons_run_queue_and_answer_escalation(board, owner):
    task, worker = plans.get_first_slice_id(plans.add_plan(board, "api")), board.add_agent("coder")
    owner.click_button(owner.get_page("/queues"), "Run default")
    board.wait_until_idle()
    assert "default running Watch the run" in extract_text(owner.get_page("/queues"))
    worker("claim", id=task)
    worker("ask", id=task, question="Which port?", option=["80", "443"])
    assert set(
        parse_buttons(WebClient.create_signed_in(board.add_member("tester")).get_page("/escalations"))
    ) == {"Plan", "Queue"}
    assert "What is your answer" in owner.click_button(owner.get_page("/"), "Write an answer").text
    owner.click_button(owner.get_page("/escalations"), "443")
    assert board.owner("show", id=task)["answers"][0]["text"] == "443"
    assert "Nothing waits for a decision" in owner.get_page("/escalations")


def test_chart_groups_by_local_day_and_never_shows_unknown_cost_as_zero(new_board, tmp_path):
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    coder = ScriptedAgent(
        tmp_path / "coder", "work", "touch one", f"touch two; {build_json_command(cost_usd=1.5)}"
    )
    board = new_board(projects=repo.build_settings(), agents={"coder": coder.settings}, timezone="Asia/Seoul")
    owner = WebClient.create_signed_in(board.owner)
    wait_for_status(board.owner, board.owner("add", title="One", proves=["test -e one"])["id"], "completed")
    assert "Unknown spend, on 1 run" in extract_text(owner.get_page("/"))
    board.advance_clock("7h")
    wait_for_status(board.owner, board.owner("add", title="Two", proves=["test -e two"])["id"], "completed")
    page = extract_text(owner.get_page("/"))
    assert "$1.50 spent, and 1 run of unknown cost" in page
    assert "$0.00" not in page
    assert board.owner.request_text("history").splitlines()[1:] == [
        "2027-01-04: 1 completed · 1 run of unknown cost",
        "2027-01-05: 1 completed · $1.50",
    ]


def test_imported_tasks_are_neither_marked_verified_nor_charted(board, owner, tmp_path):
    backlog = tmp_path / "tasks.json"
    backlog.write_text(json.dumps({"tasks": [{"id": 1, "title": "Old", "status": "done"}]}))
    board.owner.run_cli("import", backlog)
    assert "Old #1 not verified here 0 completed in two weeks" in extract_text(owner.get_page("/"))


def test_user_text_is_escaped_on_every_page(board, owner):
    worker = board.add_agent("coder")
    plan = {"name": "api", "title": MARKUP, "intent": MARKUP, "slices": [{"title": MARKUP, "plan": MARKUP}]}
    board.owner("plan add", file=plan, queue="none")
    worker("claim", id=2)
    worker("comment", id=2, text=MARKUP)
    worker("ask", id=2, question=MARKUP, option=[MARKUP])
    run_job(board, f"true # {MARKUP}")
    owner.send_message(MARKUP)
    paths = [
        "/",
        "/tasks",
        "/tasks/1",
        "/tasks/2",
        "/plans/api",
        "/queues",
        "/escalations",
        "/jobs",
        "/jobs/j1",
    ]
    for path in [
        *paths,
        "/chat",
        f"/tasks?search={MARKUP.partition('&')[0]}",
        "/tasks/<img src=x onerror=alert(1)>",
    ]:
        page = owner.get(path).text
        assert "&lt;img src=x" in page, path
        assert "<img src=x" not in page, path
        assert 'data-say="/cancel_1' not in page, path


def test_log_stream_resumes_and_enforces_role(board, owner, tmp_path):
    barrier = JobBarrier(tmp_path / "barrier")
    job = enqueue_job(board, f"printf '\\033[31mone\\n'; {barrier.wait_command}; echo two")
    with owner.open_event_stream(f"/jobs/{job}/log") as events:
        first = next(event for event in events if "one" in event["data"])
    assert json.loads(first["data"]).endswith("one\n")
    assert "31m" not in first["data"]
    barrier.release()
    with owner.open_event_stream(f"/jobs/{job}/log", {"Last-Event-ID": first["id"]}) as events:
        *output, last = events
    assert ("".join(json.loads(event["data"]) for event in output), last["event"]) == ("two\n", "ended")
    worker = WebClient.create_signed_in(board.add_member("tester"))
    assert "echo two" not in worker.get_page("/jobs") + worker.get_page(f"/jobs/{job}")
    with worker.open_event_stream(f"/jobs/{job}/log") as events:
        assert [json.loads(event["data"])["code"] for event in events] == ["FORBIDDEN"]


def test_missing_resource_or_invalid_page_number_shows_error_page(owner):
    for path, status, message in (
        ("/tasks/9", 404, "There is no task"),
        ("/plans/api", 404, "There is no plan"),
        ("/jobs/j9", 404, "There is no job"),
        ("/tasks?page=0", 400, "page"),
    ):
        response = owner.get(path)
        assert response.status_code == status
        assert message in re.search("<h1>(.*)</h1>", response.text)[1]


def test_api_page_lists_every_route(board, owner):
    page = extract_text(owner.get_page("/docs"))
    for path, methods in board.owner.send_request("GET", "/openapi.json").json()["paths"].items():
        for method in methods:
            assert f"{method.upper()} {path}" in page
