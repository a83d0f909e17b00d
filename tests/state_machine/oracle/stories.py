"""Checks that a story's status and progress are derived from its slices."""

from tests.state_machine.snapshot import CLOSED_STATUSES, STOPPED_STATUSES


def check_stories(snapshot):
    for story in snapshot.list_stories():
        statuses = [task.status for task in snapshot.list_story_slices(story.id)]
        uncancelled_statuses = [status for status in statuses if status != "cancelled"]
        progress = (uncancelled_statuses.count("completed"), len(uncancelled_statuses))
        assert (story.slices_done, story.slices_total) == progress, (
            f"Expected progress {progress} for story {story.id}."
        )
        assert story.status in _get_allowed_statuses(statuses, set(uncancelled_statuses)), (
            f"Story {story.id} is {story.status}: {statuses}."
        )


def _get_allowed_statuses(statuses, uncancelled_statuses):
    if not uncancelled_statuses:
        # The story was never planned, or had only declined proposals.
        return ("proposed", "pending", "cancelled")
    if uncancelled_statuses == {"completed"}:
        # A story that was abandoned partway may be cancelled, so that it is not reported as completed.
        return CLOSED_STATUSES if "cancelled" in statuses else ("completed",)
    if uncancelled_statuses.intersection(STOPPED_STATUSES):
        return ("blocked",)
    if uncancelled_statuses == {"proposed"}:
        return ("proposed", "pending")
    if uncancelled_statuses == {"proposed", "completed"}:
        # Slices imported as completed do not imply that the others were accepted.
        return ("proposed", "in_progress")
    return ("pending",) if uncancelled_statuses <= {"proposed", "pending"} else ("in_progress",)
