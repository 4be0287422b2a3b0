def test_the_network_finds_the_solution(example):
    assert example.main(steps=2000, points=32) < 0.01
