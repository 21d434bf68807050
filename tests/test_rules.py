"""Each lean toward more or less decay."""

import math
from dataclasses import replace

import pytest
import torch
from pytest import approx

from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.residuals import Residuals
from lightning_marglik.tuning import rules


def residuals(hardness=1.0, depth=3.0, explained=0.5):
    return Residuals(
        pull=0.0, pull_from_mean=0.0, explained=explained, hardness=hardness, depth=depth
    )


def test_every_rule_asks_for_more_on_harder_labels():
    cases = [residuals(hardness) for hardness in (0, 0.01, 0.5, 0.8, 1)]
    for rule, limits in (
        (lambda found: rules.lean(found, True), (1, 2)),
        (rules.share_for_scale_free, (0, 1)),
        (lambda found: rules.share_to_feel(found, 1, True), (0, 1)),
    ):
        values = [rule(case) for case in cases]
        assert values == sorted(values)
        assert (values[0], values[-1]) == limits
    regression = residuals(hardness=None)
    assert rules.lean(regression, True) == rules.share_to_feel(regression, 1, True) == 1


def test_the_ceiling_falls_with_depth_and_is_zero_before_fitting():
    shallow, deep = (rules.ceiling(residuals(depth=depth), backed=2) for depth in (4, 7))
    assert shallow == 1 > 0.2 > deep > 0
    assert rules.ceiling(residuals(explained=0.01), backed=1) == 0
    assert rules.ceiling(residuals(), backed=0.3) == 0.3


@pytest.mark.parametrize("other", [0.0, 0.3, 2.0])
def test_the_fraction_settles_at_what_other_regularisers_leave(other):
    fraction = 5.0
    for _ in range(3):
        fraction = rules.next_fraction(fraction, felt=fraction + other, share=1.0)
    assert fraction == approx(max(0, 1 - other))


def test_a_normalising_optimizers_decay_starts_slowly_and_a_classifiers_stays_slow():
    def fastest(steps, hardness):
        return rules.fastest_shrink(residuals(hardness), steps, is_deep=True)

    assert (1 - fastest(10_000, 1.0)) ** 500 == approx(1 / math.e, rel=0.01)
    assert fastest(25, 1.0) == fastest(25, None) == approx(fastest(10_000, 1.0) / 10)
    assert fastest(10_000, None) == math.inf


def test_on_easy_labels_the_pull_is_bounded_whatever_the_evidence_asks():
    pulls = [demand * rules.share_to_feel(residuals(0.01), demand, True) for demand in (1, 10, 100)]
    assert pulls == approx([0.25] * 3)


def test_a_network_whose_inside_moves_does_not_lean():
    assert rules.lean(residuals(), True, is_moving=True) == 1


def test_a_stride_grows_while_the_slope_keeps_its_sign_and_then_closes_in():
    value, stride, strides = torch.zeros(1), None, []
    for _ in range(25):
        stride = rules.stride(stride, 1e-9 * (3 - value), reach=2.0)
        value = value + stride
        strides.append(stride.item())
    assert strides[:4] == approx([0.3, 0.39, 0.5, 0.5])
    assert value.item() == approx(3, abs=0.03)


def test_a_single_layer_does_not_lean():
    assert rules.lean(residuals(), is_deep=False) == 1


def test_a_decay_that_is_within_half_of_the_share_is_left_alone():
    near = [rules.is_near_enough(felt, share=0.4) for felt in (0.19, 0.21, 0.59, 0.61)]
    assert near == [False, True, True, False]


def test_damped_steps_settle_where_full_ones_would_swing():
    value = torch.tensor([0.01, 3.0, 1e4])
    for _ in range(25):
        before, value = value, rules.toward(value, 16 / value)
        assert ((value / before).log10().abs() <= 1 + 1e-6).all()
    assert value.tolist() == approx([4] * 3, rel=1e-3)
    assert rules.toward(torch.ones(1), torch.zeros(1) / 0).item() == 1


def test_a_layer_that_has_shrunk_is_judged_at_its_first_norm():
    anchors = [{"weight": 6.0, "bias": 2.0}, {"frozen": 1.0}]
    squares = {"weight": torch.tensor(1.5), "bias": torch.tensor(0.5), "head": torch.tensor(9.0)}
    assert rules.anchoring(anchors, squares) == {"weight": 4, "bias": 4}


@pytest.mark.parametrize("factor", [0.2, 1, 30])
def test_the_count_at_an_anchor_is_that_of_a_power_law_spectrum(factor):
    spectrum = 1e8 / torch.arange(1, 10**6, dtype=torch.float64) ** 2

    def count(precision):
        return (spectrum / (spectrum + precision)).sum().item()

    found = count_ratio(factor, count(1), spectrum.log1p().sum().item())
    assert found == approx(count(factor) / count(1), rel=0.03)


def test_an_upper_estimate_is_halved_if_deep_and_never_exceeds_the_rank():
    assert rules.discount(count=100, rank=1000, is_deep=False) == 1
    assert rules.discount(count=100, rank=1000, is_deep=True) == 0.5
    assert 5000 * rules.discount(count=5000, rank=1000, is_deep=True) == 1000


def test_a_decay_stays_between_the_users_and_the_evidences():
    def decay(own, fraction, ceiling=1):
        return own + rules.change_in_decay(own, 10, fraction, ceiling)

    assert [decay(1, fraction) for fraction in (0, 0.5, 3)] == [1, 5, 10]
    assert [decay(40, fraction) for fraction in (0, 2, 9)] == [10, 20, 40]
    assert [decay(own, 0.5, ceiling=0.2) for own in (1, 3)] == [2, 3]


def test_a_scale_free_decay_gets_its_share_and_is_never_lowered():
    assert [rules.change_for_scale_free(change, 0.25) for change in (-4, 4)] == [0, 1]


def test_training_feels_the_larger_of_the_two_pulls():
    assert rules.felt(replace(residuals(), pull=1, pull_from_mean=3), 4, has_mean=True) == 0.75
    assert rules.felt(replace(residuals(), pull=2, pull_from_mean=1), 4, has_mean=True) == 0.5


def test_with_a_mean_a_regressions_swing_counts_by_its_size():
    swung = replace(residuals(hardness=None), pull=-8, pull_from_mean=-9)
    assert [rules.felt(swung, 4, has_mean) for has_mean in (True, False)] == [2, -2]


def test_no_momentum_and_a_mean_each_bear_less_of_the_shrink():
    assert rules.shrink_allowance(1, 1, is_coupled=True) < rules.shrink_allowance(1, 1)
    found = [rules.shrink_allowance(momentum, mean) for momentum in (1, 0) for mean in (0, 1)]
    assert found == approx([1, 0.4, 0.1, 0.04])


def test_without_momentum_less_than_a_doubling_is_not_added():
    cases = (0.5, False), (2, False), (0.5, True)
    assert [rules.if_worthwhile(added, 1, momentum) for added, momentum in cases] == [0, 2, 0.5]


def test_an_upper_estimate_is_scaled_down_to_the_rank_and_never_up():
    assert [count * rules.discount(count, 1000, False) for count in (10, 5000)] == [10, 1000]


def test_a_classifiers_settings_pay_for_the_complexity_that_a_weaker_decay_leaves():
    costs = [rules.cost_at_dose(residuals(), applied, 50, 100) for applied in (3, 1, 0.25, 0.02, 0)]
    assert costs == approx([1, 1, 2, 50**0.5, 50**0.5])
    assert rules.cost_at_dose(residuals(hardness=None), 0.25, 50, 100) == 1


def test_a_large_mean_lowers_the_ceiling_unless_a_bias_holds_it():
    def ceiling(**found):
        return rules.ceiling(replace(residuals(hardness=None), **found), backed=1)

    assert ceiling(depth=3) == ceiling(signal=0.01, depth=0.01) == 1
    assert ceiling(signal=0.2, depth=2) == approx(0.1)


def test_only_hard_labels_that_lack_decay_are_urgent():
    assert rules.is_urgent(residuals(0.95), felt=0.5, share=1, steps=200)
    assert not rules.is_urgent(replace(residuals(0.95), accuracy=0.9), 0.5, 1, 200)
    others = (0.5, 0.5, 200), (None, 0.5, 200), (0.95, 1.2, 200), (0.95, 0.5, 50)
    assert not any(rules.is_urgent(residuals(hard), felt, 1, steps) for hard, felt, steps in others)


def test_amounts_get_the_whole_slope_with_one_hidden_layer():
    assert [rules.is_deep_for(matrices, True) for matrices in (1, 2, 3)] == [False, False, True]
    assert [rules.is_deep_for(matrices, False) for matrices in (1, 2)] == [False, True]
