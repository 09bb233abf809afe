"""What a release of a Trainer or of torch turns off if it removes a private name that is used."""

from lightning_cudatime.failures import warn

_PREFETCH = "the check on whether the loaders' workers keep up"
_ENDING = "ending the run at an exception; it ends when Python does"
_MONITORS = "the values for monitors in mid-epoch, and the bare keys at its end"

NEEDED_FOR = {
    # Lightning
    "_batches_that_stepped": "Lightning's own x-axis; rows go by global_step",
    "_broadcast_sigterm_tensor": "step_sync_time; a wait between steps is in other_time",
    "_callback_metrics": _MONITORS,
    "_combined_loader": "the loaders' settings, and telling their start from a fetch",
    "_iterator": f"telling a loader's start from a fetch, and {_PREFETCH}",
    "_load_current_iterator": "telling a later loader's start from a fetch",
    "_logged_outputs": "the epoch's rows of a stage with several loaders",
    "_logger_connector": f"the progress bar, the cost of self.log, {_MONITORS}",
    "_plugin_to_compute_dtype": "MFU",
    "_progress_bar_metrics": "the values in the progress bar",
    "_results": "a cheap epoch's end, the note on waits in self.log, and naming the bar's values",
    "_run_sanity_check": "naming the sanity check's cost",
    "_run_stage": "the last save after an exception in a spawned process",
    "_should_accumulate": "telling a batch that only accumulates gradients from an update",
    "update_metrics": "a cheap epoch's end",
    "_val_check_time_interval": "validations by the clock in the time remaining",
    "_wrap_closure": "telling a manual optimizer's closure from its update",
    # transformers
    "_evaluate": _ENDING,
    "_finalize_training": _ENDING,
    "_run_epoch": _ENDING,
    "_save_checkpoint": "naming the cost of checkpoints",
    # torch
    "_MultiProcessingDataLoaderIter": _PREFETCH,
    "_current_graph_task_id": "regions inside a GPU's backward",
    "_data_queue": _PREFETCH,
    "_enable_record_function": "keeping a trace out of the workers that start during it",
    "_get_sequence_nr": "counting a function's operations, and seeing a step that has no blocks",
    "_profiler_enabled": "leaving torch.profiler's steps unsampled",
    "_worker_loop": "the stacks, regions and memory of the loaders' workers",
    "_get_default_store": "other ranks' rows between epochs' ends",
    "_num_workers": _PREFETCH,
    "_prefetch_factor": _PREFETCH,
    "_prepare_trace": "ending a trace before another torch.profiler starts",
    "_rcvd_idx": _PREFETCH,
    "_send_idx": _PREFETCH,
    "_worker_result_queue": _PREFETCH,
    "_sync_buffers": "buffer_sync_time; that wait is in forward_time",
    "skip_code": "keeping the timer's own hooks from torch.compile",
}


class _IfPresent:
    """Leaves its block where one of those names is missing, and warns of each once."""

    def __init__(self) -> None:
        self.missing: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, AttributeError) or error.name not in NEEDED_FOR:
            return False
        if error.name not in self.missing:
            self.missing.add(error.name)
            warn(
                f"this release of the Trainer or of torch has no {error.name}. Timing goes on "
                f"without {NEEDED_FOR[error.name]}. A later lightning-cudatime may know it."
            )
        return True


IF_PRESENT = _IfPresent()
