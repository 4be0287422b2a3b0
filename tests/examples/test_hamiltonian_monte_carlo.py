def test_the_posterior_covers_the_true_weights(example):
    chain = example.main(points=500, draws=600)
    assert (abs(chain.mean(0) - example.TRUE_WEIGHTS) < 3 * chain.std(0)).all()
    assert ((chain.std(0) > 0.08) & (chain.std(0) < 0.3)).all()
