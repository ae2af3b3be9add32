"""A resumed run equals an uninterrupted one, and repeats at most one batch of queries."""

import errno
import resource

import numpy as np
import pytest

import pinprick
from pinprick.engine.setup.model_identity import PROBE_COUNT
from pinprick.errors import InputError, RunStopped
from tests.engine.step_models import (
    FailingModel,
    get_first_pixel_level,
    make_images,
    predict_step_label,
    predict_step_scores,
    run_evaluation,
    search_ascending,
    search_ascending_batches,
    search_random_corners,
)
from tests.resource_limits import limit_file_size
from tests.synthetic_models import (
    CountingModel,
    make_gray_images,
    make_label_only,
    make_linear_model,
    predict_constant_label,
)

IMAGES, LINEAR_MODEL = make_gray_images(12, spread=20), make_linear_model((1, 8, 8))
BATCH_SIZE = 4
SETTINGS_BY_SCENARIO = {
    "scores": {"attack": search_random_corners},
    "candidate batches": {"attack": "hopskipjump", "minimize": True, "pixels": "float"},
    "multiple attacks": {"attack": ["rays", search_random_corners], "access": "label"},
    "targeted": {"attack": search_random_corners, "targets": "random"},
}


def run_on_images(model, **settings):
    return run_evaluation(
        model,
        IMAGES,
        **{"budget": 30, "batch_size": BATCH_SIZE, "attack": search_random_corners} | settings,
    )


def assert_same_result(result, expected):
    assert result.run.records == expected.run.records
    assert np.array_equal(result.adversarial, expected.adversarial)


def read_files(directory):
    paths = (path for path in directory.rglob("*.*") if path.suffix not in (".sqlite", ".lock"))
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("interrupt_fraction", [0.03, 0.5, 0.9])
@pytest.mark.parametrize("scenario", SETTINGS_BY_SCENARIO)
def test_interrupted_run_resends_at_most_one_batch(
    scenario, interrupt_fraction, tmp_path, monkeypatch
):
    monkeypatch.setattr("pinprick.runs.journal._MAX_UNINDEXED_ROWS", 50)
    expected = run_on_images(LINEAR_MODEL, **SETTINGS_BY_SCENARIO[scenario])
    first_model, second_model = (
        FailingModel(LINEAR_MODEL, max_image_count=interrupt_fraction * expected.total_queries),
        FailingModel(LINEAR_MODEL),
    )
    with pytest.raises(KeyboardInterrupt):
        run_on_images(first_model, out=tmp_path, **SETTINGS_BY_SCENARIO[scenario])
    if interrupt_fraction > 0.1:
        stopped = pinprick.load(tmp_path)
        assert (stopped.complete, stopped.total_queries) == (False, first_model.image_count)
    else:
        with pytest.raises(InputError, match="no results yet"):
            pinprick.load(tmp_path)
    resumed = run_on_images(second_model, out=tmp_path, **SETTINGS_BY_SCENARIO[scenario])
    assert_same_result(resumed, expected)
    assert resumed.warnings == expected.warnings
    assert resumed.total_queries == first_model.image_count + second_model.image_count
    assert resumed.total_queries <= expected.total_queries + BATCH_SIZE + PROBE_COUNT


@pytest.mark.parametrize(
    "initial_settings", [{"budget": 7}, {"limit": 3}, {"budget": 7, "limit": 9}], ids=str
)
@pytest.mark.parametrize("scenario", SETTINGS_BY_SCENARIO)
def test_run_resumes_with_higher_budget_or_limit(scenario, initial_settings, tmp_path):
    expected, model = (
        run_on_images(LINEAR_MODEL, **SETTINGS_BY_SCENARIO[scenario]),
        CountingModel(LINEAR_MODEL),
    )
    run_on_images(model, out=tmp_path, **SETTINGS_BY_SCENARIO[scenario] | initial_settings)
    extended = run_on_images(model, out=tmp_path, **SETTINGS_BY_SCENARIO[scenario])
    assert_same_result(extended, expected)
    assert_same_result(pinprick.load(tmp_path), expected)
    # With `minimize`, each of the 12 images may verify one example that is later superseded.
    assert extended.total_queries == model.images <= expected.total_queries + PROBE_COUNT + 12


def test_candidate_batch_truncated_by_budget_is_completed(tmp_path):
    model, settings = (
        CountingModel(predict_step_label),
        {"attack": search_ascending_batches, "out": tmp_path},
    )
    assert not run_evaluation(model, make_images(103), budget=6, **settings).success.any()
    assert run_evaluation(model, make_images(103), budget=20, **settings).queries.tolist() == [7]
    clean_count, probe_count, attack_count, verification_count = 2, 3, 8, 1
    assert model.images == clean_count + probe_count + attack_count + verification_count


def test_images_with_error_status_are_retried(tmp_path):
    expected = run_on_images(LINEAR_MODEL)
    failing_model = FailingModel(LINEAR_MODEL, expected.total_queries // 2, RuntimeError())
    assert "error" in run_on_images(failing_model, out=tmp_path).status
    assert_same_result(run_on_images(FailingModel(LINEAR_MODEL), out=tmp_path), expected)


def test_run_resumes_with_higher_max_queries(tmp_path):
    assert not run_on_images(LINEAR_MODEL, max_queries=100, out=tmp_path).complete
    assert_same_result(
        run_on_images(LINEAR_MODEL, max_queries=1000, out=tmp_path), run_on_images(LINEAR_MODEL)
    )


@pytest.mark.parametrize("max_bytes", [0, 100, 3000, 70_000, 200_000])
def test_run_resumes_after_disk_full_error(tmp_path, max_bytes):
    model, expected = CountingModel(LINEAR_MODEL), run_on_images(LINEAR_MODEL)
    try:
        with limit_file_size(max_bytes):
            stopped = run_on_images(model, out=tmp_path)
    except (InputError, RunStopped) as error:
        assert "Cannot keep a run" in str(error) or "could not be saved" in str(error)
    else:
        assert any("could not be saved" in warning for warning in stopped.warnings)
        assert (stopped.complete, stopped.total_queries) == (False, model.images)
    resumed = run_on_images(model, out=tmp_path)
    assert_same_result(resumed, expected)
    assert (
        resumed.total_queries == model.images <= expected.total_queries + BATCH_SIZE + PROBE_COUNT
    )


def test_disk_full_error_after_last_query_preserves_result(tmp_path):
    def fill_disk(progress):
        if progress.stage == "attack" and progress.done == progress.total:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))

    with limit_file_size(resource.RLIM_INFINITY):
        result = run_on_images(LINEAR_MODEL, out=tmp_path, progress=fill_disk)
    assert_same_result(result, run_on_images(LINEAR_MODEL))
    assert_same_result(pinprick.load(tmp_path), result)
    assert pinprick.load(tmp_path).total_queries == result.total_queries
    assert [warning.split(" could")[0] for warning in result.warnings] == [
        "The run's header",
        "The report",
    ]
    assert not [*tmp_path.glob("*.part"), *tmp_path.glob("*.html")]
    with limit_file_size(100), pytest.raises(InputError) as error_info:
        result.report(tmp_path / "second_report.html")
    assert error_info.value.__cause__.errno == errno.EFBIG


def search_with_option(task, rng, *, step=1):
    yield from search_ascending(task, rng)


def yield_clean_image(task, rng, *, step=1):
    yield task.image


INITIAL_SETTINGS = {
    "model": predict_step_scores,
    "images": make_images(107, 20, 30),
    "labels": [0, 0, 0],
    "limit": 2,
}
INITIAL_SETTINGS |= {"attack": search_with_option, "eps": "8/255"}


@pytest.mark.parametrize(
    ("change", "field_name"),
    [
        ({"model": predict_step_label}, "model"),
        ({"mean": 0.1}, "model"),
        ({"images": make_images(106, 21, 31)}, "data"),
        ({"images": make_images(107, 20, 30, 40), "labels": [0] * 4, "limit": None}, "data"),
        ({"labels": [1, 1, 1]}, "data"),
        ({"labels": None}, "data"),
        ({"limit": 1}, "limit"),
        ({"budget": 19}, "budget"),
        ({"seed": 1}, "seed"),
        ({"eps": "9/255"}, "eps"),
        ({"norm": "l2"}, "norm"),
        ({"pixels": "float"}, "pixels"),
        ({"minimize": True}, "minimize"),
        ({"access": "label"}, "access"),
        ({"targets": "random"}, "targets"),
        ({"output": "probabilities"}, "output"),
        ({"randomised": True}, "randomised"),
        ({"classes": ["a", "b"]}, "classes"),
        ({"attack": search_ascending}, "attack"),
        ({"attack": pinprick.attack("search_with_option")(yield_clean_image)}, "attack code"),
        ({"options": {"step": 2}}, "option step"),
        ({"search_on": predict_step_scores}, "search_on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_setting_is_named_in_error_and_files_are_unchanged(tmp_path, change, field_name):
    run_evaluation(**INITIAL_SETTINGS, out=tmp_path)
    original_files = read_files(tmp_path)
    with pytest.raises(InputError, match=f"differs in its {field_name}"):
        run_evaluation(**INITIAL_SETTINGS | change, out=tmp_path)
    assert read_files(tmp_path) == original_files


def test_different_search_copy_with_same_name_is_refused(tmp_path):
    run_evaluation(
        predict_step_label,
        make_images(107),
        search_on=lambda x: predict_step_label(x),
        out=tmp_path,
    )
    with pytest.raises(InputError, match="differs in its surrogate or search copy"):
        run_evaluation(
            predict_step_label,
            make_images(107),
            search_on=lambda x: predict_constant_label(x),
            out=tmp_path,
        )


def test_attack_code_can_change_if_every_image_failed(tmp_path):
    failing_attack, fixed_attack = (
        pinprick.attack("custom")(search) for search in (lambda task, rng: 1 / 0, search_ascending)
    )
    assert run_evaluation(
        predict_step_label, make_images(107), attack=failing_attack, out=tmp_path
    ).status.tolist() == ["error"]
    assert run_evaluation(
        predict_step_label, make_images(107), attack=fixed_attack, out=tmp_path
    ).queries.tolist() == [3]


def test_resume_without_original_classes_is_refused(tmp_path):
    def predict_class_name(batch):
        return ["cat"] * len(batch)

    run_evaluation(predict_class_name, make_images(1), classes=["cat", "dog"], out=tmp_path)
    with pytest.raises(InputError, match="classes"):
        run_evaluation(predict_class_name, make_images(1), budget=30, out=tmp_path)


def test_higher_budget_is_refused_for_budget_paced_attack(tmp_path):
    paced_attack = pinprick.attack("paced", paced_by_budget=True)(search_ascending)
    run_evaluation(predict_step_label, make_images(1), attack=paced_attack, out=tmp_path)
    with pytest.raises(InputError, match="paces its steps"):
        run_evaluation(
            predict_step_label, make_images(1), attack=paced_attack, budget=30, out=tmp_path
        )


@pytest.mark.parametrize(
    ("original_model", "changed_model"),
    [
        (predict_step_scores, lambda x: 2 * predict_step_scores(x)),
        (predict_step_label, predict_constant_label),
    ],
    ids=["other scores", "the same clean labels"],
)
def test_changed_model_with_same_fingerprint_is_refused(tmp_path, original_model, changed_model):
    run_evaluation(CountingModel(original_model), make_images(107, 106), limit=1, out=tmp_path)
    original_files = read_files(tmp_path)
    with pytest.raises(InputError, match="differs in its model"):
        run_evaluation(CountingModel(changed_model), make_images(107, 106), out=tmp_path)
    assert read_files(tmp_path) == original_files
    assert run_evaluation(
        CountingModel(original_model), make_images(107, 106), out=tmp_path
    ).queries.tolist() == [3, 4]


def test_replies_from_refused_run_are_not_reused(tmp_path):
    images, labels = make_images(*[20, 200] * 20), [0, 1] * 20
    with pytest.raises(InputError, match="Clean accuracy"):
        run_evaluation(
            CountingModel(lambda x: get_first_pixel_level(x) < 110), images, labels, out=tmp_path
        )
    fixed_model = CountingModel(predict_step_label)
    result = run_evaluation(fixed_model, images, labels, budget=1, out=tmp_path)
    assert (result.clean_accuracy, result.total_queries) == (1, fixed_model.images)
    assert not result.run.header.randomised


def test_interrupted_clean_pass_leaves_no_stale_original(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_evaluation(
            FailingModel(make_label_only(LINEAR_MODEL), 0),
            (IMAGES + 0.5) / 255,
            pixels="float",
            out=tmp_path,
        )
    assert_same_result(run_on_images(LINEAR_MODEL, out=tmp_path), run_on_images(LINEAR_MODEL))
