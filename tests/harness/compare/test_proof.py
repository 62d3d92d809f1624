from llmconform.cli.main import main
from llmconform.harness.compare.gate import compare
from llmconform.harness.results import Answer
from tests.support.runs import Case, make_run


def test_a_server_that_took_to_a_stock_answer_passes_neither_the_gate_nor_judge(tmp_path):
    def run_saying(name, *openings):
        answers = [Answer(str(n), True, opening) for n, opening in enumerate(openings)]
        return make_run(tmp_path / name, Case("chat/hello", fields={"answers": answers}))

    before, after = run_saying("before", "A", "B", "C"), run_saying("after", "No", "No", "No")
    assert [compare(before, run).exit_status for run in (before, after)] == [0, 2]
    assert [main(["judge", str(run.path)]) for run in (before, after)] == [0, 2]
