from checkmate_py.solvers import chen


def test_a_skip_hides_the_steps_that_it_passes():
    assert chen.articulation_points(6, [(0, 1), (1, 2), (2, 3), (1, 3), (3, 4), (4, 5)]) == [
        1,
        3,
        4,
    ]


def test_sixteen_candidates_make_four_segments():
    assert chen.sqrt_segmentation(range(16)) == (3, 7, 11, 15)
    assert chen.sqrt_segmentation([]) == ()


def test_a_segment_ends_at_the_first_candidate_over_its_size():
    assert chen.greedy_segmentation([0, 1, 3, 4], [4, 4, 9, 1, 1], 5) == (1, 3)


def test_the_first_segment_size_is_the_papers_estimate():
    assert chen.greedy_segmentations(range(16), [1] * 17)[0] == (4, 9, 14)
