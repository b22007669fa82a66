from pipeline.tracking.metrics import RateMeter
from pipeline.tracking.observer import Progress


def progress(seconds, **workers):
    counters = {name: {"output_tokens": tokens, "passes": passes} for name, (tokens, passes) in workers.items()}
    total = {key: sum(counts[key] for counts in counters.values()) for key in ("output_tokens", "passes")}
    return Progress(seconds, 1, 0, 4, total, counters, 0.5, {})


def test_a_point_is_the_rate_since_the_one_before_also_for_each_worker():
    meter = RateMeter()
    meter.sample(progress(2, a=(100, 100)))
    assert meter.sample(progress(3, a=(150, 120))) == []
    points = {name: (value, step) for name, value, step in meter.sample(progress(6, a=(300, 200), b=(40, 20)))}
    assert (points["tokens_per_s"], points["tokens_per_step"], points["progress"]) == ((60, 6), (2, 6), (0.25, 6))
    assert (points["tokens_per_s_of/a"], points["tokens_per_s_of/b"]) == ((50, 6), (10, 6))
    assert "acceptance_rate" not in points


def test_a_weeks_job_has_a_few_thousand_points():
    meter = RateMeter()
    assert 1000 < sum(bool(meter.sample(progress(second, a=(1, 1)))) for second in range(0, 7 * 86400, 20)) < 2000
