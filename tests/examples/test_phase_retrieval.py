def test_the_aberration_is_recovered(example):
    assert example.main(side=32) < 1e-3
