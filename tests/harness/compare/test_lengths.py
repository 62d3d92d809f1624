from llmconform.harness.compare.lengths import length_warnings


def test_targets_whose_replies_differ_in_length_get_a_warning():
    def rows(*lengths):
        return [{"target": f"t{n}", "stage": "c8", "output_tokens": n} for n in lengths]

    assert length_warnings(rows(100)) == length_warnings(rows(100, 95, None)) == []
    [warning] = length_warnings(rows(60, 100, 80))
    assert "100 tokens from t100 but 60 from t60" in warning
