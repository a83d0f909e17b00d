from tests.benchmarks.operations import cases


def test_every_operation_has_benchmark_case():
    assert {case.operation.name for case in cases.list_cases()} == cases.OPERATIONS.keys()
