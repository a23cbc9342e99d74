import pytest

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits_of
from jaxrl_llm.rewards import cluster, cluster_share, majority_vote


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([r"\boxed{\frac{1}{2}}", r"\boxed{2}", "It is 0.5", "Answer: 1/2"], [0, 1, 0, 0]),
        ([r"\boxed{x+1}", r"\boxed{1+x}", r"\boxed{x-1}"], [0, 0, 1]),
        ([r"\boxed{dog}", r"\boxed{god}", r"\boxed{\text{Dog}}"], [0, 1, 0]),
        (["Answer: 18 eggs", "#### 18", "3 - 18", "So -18"], [0, 0, 0, 1]),
        (["So 3 million", "So 3", r"\boxed{3,000,000}"], [0, 1, 0]),
        ([r"Answer: $2k\pi$", r"\boxed{2k\pi}", r"\boxed{2L+2W}", r"\boxed{2W+2L}"], [0, 0, 1, 1]),
        (["Answer: 5 cm", "Answer: 5 m", "It is 5 metres"], [0, 1, 1]),
        (["Answer: C", "Answer: C++", "Answer: C#", "Answer: c++"], [0, 1, 2, 1]),
        (["<think>4", "", r"\boxed{4", "4"], [-1, -1, -1, 0]),
    ],
)
def test_clusters(responses, expected):
    assert cluster(responses) == expected


def test_each_answer_is_compared_with_a_clusters_first_member():
    assert cluster(["1", "2", "3", "Answer: 4"], same=lambda a, b: abs(int(a) - int(b)) <= 1) == [0, 0, 1, 1]


def test_groups_vote_apart_and_a_tie_goes_to_the_earliest():
    assert majority_vote(["a", "b", "b", "b", "b", "a"], [7, 9, 7, 9, 7, 9], [False] * 6) == [0, 1, 1, 1, 1, 0]
    assert majority_vote(["b", "a", "a", "b"], [0] * 4, [False] * 4) == [1, 0, 0, 1]


def test_silence_and_truncation_never_win():
    assert majority_vote(["", "", "b", "b", "a"], [0] * 5, [False, False, True, True, False]) == [0, 0, 0, 0, 1]
    assert majority_vote(["", ""], [0, 0], [False] * 2) == [0, 0]


def test_a_share_is_of_the_whole_group_and_a_hang_gets_nothing():
    scores = cluster_share(["3", r"\boxed{9^{9^{9^9}}}", "", r"\boxed{6/2}"], [0] * 4, [False] * 4, timeout=1)
    assert (scores, scores.notes) == ([0.5, 0, 0, 0.5], ["", "timeout", "no_answer", ""])


def test_a_comparison_that_is_no_function_is_refused():
    with pytest.raises(ConfigError, match="must be a function"):
        traits_of(majority_vote).check(same=3, timeout=5)
