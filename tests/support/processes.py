"""Finds a job's processes from outside the sandbox, where its namespaced pids are not valid."""

import psutil


def find_processes_in_directory(directory):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(directory)]
