"""The web page in headless Chromium. A script error or a Content Security Policy violation fails the test."""

import pytest
from playwright.sync_api import expect

from tests.support.jobs import JobBarrier, enqueue_job
from tests.support.web_client import launch_chromium, sign_in_browser

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def new_tab(browser):
    errors = []

    def open_tab(**options):
        tab = browser.new_context(**options).new_page()
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        return tab

    yield open_tab
    for context in browser.contexts:
        context.close()
    assert errors == []


def send_message(tab, text):
    tab.get_by_label("Message").fill(text)
    tab.get_by_label("Send").click()
    expect(tab.get_by_label("Message")).to_have_value("")


def click_button(tab, label):
    tab.locator("#transcript").get_by_role("button", name=label).last.click()


def test_full_slice_lifecycle_in_web_chat(board, new_tab):
    owner = new_tab()
    phone = new_tab(viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    sign_in_browser(owner, board.owner)
    sign_in_browser(phone, board.add_member("tester"))
    send_message(owner, "/add Fix <b>the</b> login")
    expect(phone.get_by_role("region", name="To do")).to_contain_text("Fix <b>the</b> login")

    phone.get_by_role("button", name="Chat").click()
    send_message(phone, "/list")
    click_button(phone, "/show_1")
    expect(phone.locator(".bubble").last).to_contain_text("normal priority")
    click_button(phone, "Claim")
    expect(owner.get_by_role("region", name="In progress")).to_contain_text("tester")
    owner.get_by_label("Message").fill("a draft")
    owner.get_by_role("link", name="Fix <b>the</b> login").click()
    owner.get_by_role("heading", name="History").click()
    click_button(phone, "Report")
    expect(phone.locator(".bubble").last).to_contain_text("Reply to finish")
    send_message(phone, "41 tests pass")

    expect(owner.locator("#attempt-1")).to_contain_text("41 tests pass")
    expect(owner.locator("#history dl")).to_be_visible()
    expect(owner.get_by_label("Message")).to_have_value("a draft")
    click_button(owner, "Approve")
    expect(owner.locator("#attempt-1")).to_contain_text("Approved by owner")
    expect(phone.locator("#transcript")).not_to_contain_text("To verify")
    assert board.owner("show", id=1)["status"] == "completed"

    board.owner("member remove", name="tester")
    expect(phone.get_by_text("This board is private")).to_be_visible()


def test_plan_file_is_attached_and_secret_stays_visible_after_navigation(board, new_tab):
    tab = new_tab()
    sign_in_browser(tab, board.owner)
    send_message(tab, "/member add coder agent:yes role:worker")
    plan = {
        "name": "api.yaml",
        "mimeType": "text/yaml",
        "buffer": b"name: api\nslices: [{title: Add the table}]",
    }
    tab.locator("#file").set_input_files(plan)
    tab.get_by_label("Send").click()
    tab.get_by_role("link", name="Queues").click()
    tab.get_by_role("link", name="api").click()
    expect(tab.locator(".graph")).to_contain_text("Add the table")
    expect(tab.locator("#transcript")).to_contain_text("cb_")
    tab.go_back()
    expect(tab.get_by_role("heading", name="Queues")).to_be_visible()


def test_log_streams_across_restart_for_member_and_watch_link(board, new_tab, tmp_path):
    board.update_settings(server={"port": int(board.url.rpartition(":")[2])})
    barrier = JobBarrier(tmp_path / "barrier")
    job = enqueue_job(board, f"echo '<i>one</i>'; {barrier.wait_command}; echo two")
    member, guest = new_tab(), new_tab()
    sign_in_browser(member, board.owner)
    member.get_by_role("link", name="Jobs").click()
    member.get_by_role("link", name=job).click()
    guest.goto(board.owner("job link", id=job)["link"])
    for tab in (member, guest):
        expect(tab.get_by_label("The log")).to_have_text("<i>one</i>")
    board.restart()
    barrier.release()
    for tab in (member, guest):
        expect(tab.get_by_label("The log")).to_have_text("<i>one</i> two")
        expect(tab.locator("main .pill")).to_have_text("completed")
