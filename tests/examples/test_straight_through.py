def test_binary_weights_learn_with_the_estimator(example, backend):
    before, after = example.main(16, 50, backend)
    assert before < 0.75
    assert after > 0.99
