"""What is left when timing has failed."""

from lightning_cudatime._core import Recorder
from lightning_cudatime.adapters.publishing import Publisher
from lightning_cudatime.phases import DATA, ITERATION, OTHER, PHASES, Loader, Stage


class StandIn:
    """Counts each batch as dropped, and keeps every key there for monitors, which raise without.

    It knows only the host's time from one batch end to the next, and books it as `other_time`.
    """

    def __init__(self, recorder: Recorder, publisher: Publisher, *, on_step: bool) -> None:
        self._recorder = recorder
        self._publisher = publisher
        self._on_step = on_step

    def finish_batch(self, stage: Stage, loader: Loader) -> None:
        self._stop_measuring()
        if not self._recorder.host_so_far():
            self._begin_iteration()
        self._recorder.count((stage, loader))
        if stage == "train" and self._on_step:
            self._publisher.show_live(self._recorder.host_so_far(), from_run_clock=False)
        self._begin_iteration()

    def finish_epoch(self) -> None:
        self._stop_measuring()
        self._recorder.end()

    def _stop_measuring(self) -> None:
        self._recorder.read_finished_marks()
        self._recorder.close()

    def _begin_iteration(self) -> None:
        self._recorder.begin(DATA)
        for column in range(ITERATION + 1, len(PHASES)):
            self._recorder.mark(column)
        self._recorder.mark(OTHER)
