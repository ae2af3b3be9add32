"""A whole run, stage by stage."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from threadpoolctl import ThreadpoolController

from pinprick.engine.config import RunConfig, RunData, RunModels
from pinprick.engine.progress import Progress, ProgressReporter
from pinprick.engine.querying.client import ModelClient, QueryCounter
from pinprick.engine.querying.executor import QueryExecutor
from pinprick.engine.search.gradient_search import GradientSearch
from pinprick.engine.search.sequence import AttackSequence
from pinprick.engine.search.stage import AttackStage, Dispatcher, run_attack_stage
from pinprick.engine.search.verification import MAJORITY_RULE
from pinprick.engine.setup.clean_pass import run_clean_pass
from pinprick.engine.setup.preparation import prepare_run
from pinprick.engine.setup.resume import (
    carry_over_records,
    check_resumable,
    discard_invalid_replies,
)
from pinprick.errors import InputError, QueryCapReached, RunStopped
from pinprick.runs.run import Run
from pinprick.runs.schema import Header, recount_queries
from pinprick.runs.store import STORAGE_ERRORS, Store, open_store


def run_evaluation(
    config: RunConfig,
    models: RunModels,
    data: RunData,
    dispatcher: Dispatcher,
    on_progress: Callable[[Progress], None] | None,
) -> Run:
    """Raises `RunStopped` only during the clean pass; a later stop gives an incomplete run."""
    settings, sample = config.settings, data.sample
    with ExitStack() as stack:
        check = partial(check_resumable, config, models, data)
        store = stack.enter_context(
            open_store(
                settings.out, sample.data.load_image, sample.shape, models.model.fingerprint, check
            )
        )
        counter = QueryCounter(
            store.previous_sent_count, settings.max_queries, settings.rate, store.save_sent_count
        )
        progress = ProgressReporter(on_progress, counter)
        executor = QueryExecutor(
            models, settings, sample.shape, counter, store.append_journal, progress.report_if_due
        )
        # On some platforms PyTorch's gradients use the same BLAS threads.
        if settings.access != "gradients" or models.model.concurrency > 1:
            stack.enter_context(_limit_blas_threads(executor.client))
        dispatcher.prepare_workers(sample, store)
        try:
            discard_invalid_replies(store)
            clean = run_clean_pass(config, data, executor, store, progress)
            header, records, inputs, policy = prepare_run(
                config, models, data, clean, store.previous_run
            )
            sequence = AttackSequence(
                header.threat, config.attacks, header.budget, header.seed, policy, header.has_labels
            )
            records |= carry_over_records(store.previous_run, sequence)
            gradient_search = None
            if models.open_gradient_model is not None:
                model = stack.enter_context(
                    models.open_gradient_model(header.output, header.randomised)
                )
                gradient_search = GradientSearch(
                    model, settings.batch_size, model.max_retained_images, progress.report_if_due
                )
                saved_passes = store.previous_run.header.check_passes if store.previous_run else 0
                header = header.model_copy(
                    update={"check_passes": saved_passes + model.forward_count}
                )
            stage = AttackStage(
                sequence,
                records,
                inputs,
                store,
                executor,
                progress,
                config.adds_untargeted,
                gradient_search,
            )
            indices, store.deferred_originals = store.deferred_originals or [], None
            dispatcher.save_originals(sample, store, indices)
            store.save_run(_snapshot_run(header, stage, store))
        except QueryCapReached as error:
            if store.previous_run is None:
                raise
            return _stop_at_cap(store.previous_run, counter.sent, error)
        except STORAGE_ERRORS as error:
            raise RunStopped(f"the run could not be saved: {error}") from error
        return _attack_and_save(header, stage, store, dispatcher)


@contextmanager
def _limit_blas_threads(client: ModelClient) -> Iterator[None]:
    """BLAS rounds by its thread count, so attacks use one thread here, as they do on a worker."""
    blas = ThreadpoolController().select(user_api="blas")
    thread_count = max((library["num_threads"] for library in blas.info()), default=1)
    # A model that is called on the attacks' thread may use BLAS itself.
    if client.model.concurrency == 1 and thread_count > 1:
        client.create_call_context = partial(blas.limit, limits=thread_count)
    with blas.limit(limits=1):
        yield


def _stop_at_cap(previous: Run, sent_count: int, error: QueryCapReached) -> Run:
    """The model is unconfirmed, so only an incomplete run, which never passes, is returned."""
    message = f"The run was not resumed: {error}. Raise --max-queries."
    if all(record.status not in ("not_attacked", "error") for record in previous.records):
        raise InputError(f"{message} `pinprick report` reads the saved result.") from None
    header = previous.header.model_copy(update={"warnings": [*previous.header.warnings, message]})
    return replace(previous, header=recount_queries(header, previous.records, sent_count))


def _attack_and_save(
    header: Header, stage: AttackStage, store: Store, dispatcher: Dispatcher
) -> Run:
    stop_reason: RunStopped | None = RunStopped("it was interrupted")
    try:
        run_attack_stage(stage, dispatcher)
        stop_reason = None
    except RunStopped as error:
        stop_reason = error
    except STORAGE_ERRORS as error:
        stop_reason = RunStopped(f"it could not be saved: {error}")
    finally:
        run = _snapshot_run(header, stage, store, stop_reason)
        try:
            store.save_run(run)
        except STORAGE_ERRORS as error:
            # Each finished record is on disk already, so the result is still returned.
            run = run.with_write_failure(f"The run's header could not be saved: {error}.")
    return run


def _snapshot_run(
    header: Header, stage: AttackStage, store: Store, stop_reason: RunStopped | None = None
) -> Run:
    records, executor = stage.list_reportable_records(), stage.executor
    warnings = [*header.warnings, *[MAJORITY_RULE] * stage.is_randomized]
    if stop_reason is not None:
        how = "with a larger --max-queries" if isinstance(stop_reason, QueryCapReached) else "again"
        advice = f" Run the same command {how} to resume." * (store.directory is not None)
        warnings.append(f"The run stopped early: {str(stop_reason).rstrip('.')}.{advice}")
    if failed := [record for record in records if record.message]:
        warnings.append(
            f"{len(failed)} of {len(records)} images have no result. "
            f"The first is {failed[0].id}: {failed[0].message}"
        )
    durations = {
        "seconds": stage.progress.elapsed_seconds,
        "model_seconds": executor.model_seconds,
        "surrogate_seconds": sum(surrogate.seconds for surrogate in executor.models.surrogates),
    }
    update: dict[str, object] = {"warnings": warnings, "randomised": stage.is_randomized}
    update |= durations
    if previous := store.previous_run:
        update |= {key: getattr(previous.header, key) + value for key, value in durations.items()}
        update["created"] = previous.header.created
    header = recount_queries(header.model_copy(update=update), records, executor.counter.sent)
    return Run(header, records, store.images, store.directory)
