"""The actions that take a slice from its report to the branch.

`dispatcher` starts each pending action. `verification` decides which checks a commit needs, `checks` runs each one
as a job, and `landing` puts an approved commit on the branch.
"""
