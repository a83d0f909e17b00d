"""An independent implementation of the board's rules, from the docs. It must not import the product."""

from tests.state_machine.oracle import liveness, pending_actions, queues, responses, stories
from tests.state_machine.oracle.limits import AttemptLimitChecker, JobLimitChecker, SpendingLimitChecker
from tests.state_machine.oracle.transitions import TransitionChecker


class Oracle:
    def __init__(self, settings, environment, coverage):
        self._settings, self._environment, self._coverage = settings, environment, coverage
        self._transition_checker = TransitionChecker(settings, environment, coverage)
        self._limit_checkers = [
            AttemptLimitChecker(settings.budget),
            SpendingLimitChecker(settings),
            JobLimitChecker(),
        ]

    def check_step(self, step, time):
        responses.check_response(step, self._transition_checker)
        self._transition_checker.check_step(step)
        for limit_checker in self._limit_checkers:
            limit_checker.check_step(step)
        queues.check_queues(step)
        pending_actions.check_pending_actions(step.after)
        # Imported stories get their status from the next request.
        if step.operation != "transfer add":
            stories.check_stories(step.after)
        liveness.check_liveness(step, time, self._settings)
        previous_escalation_ids = {escalation.id for escalation in step.before.escalations.values()}
        self._coverage.escalation_causes.update(
            str(row.cause) for row in step.after.escalations.values() if row.id not in previous_escalation_ids
        )

    def check_main_branch(self):
        main_commits = set(self._environment.repo.run_git("rev-list", "main").split())
        missing_commits = self._transition_checker.landed_commits - main_commits
        assert not missing_commits, f"Commits of completed slices are not on main: {missing_commits}."
        work_commits = main_commits & self._environment.commits.keys()
        unapproved_commits = work_commits - self._transition_checker.approved_commits
        assert not unapproved_commits, f"Unapproved commits are on main: {unapproved_commits}."
