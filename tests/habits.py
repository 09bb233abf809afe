"""Jobs with seeded mixes of ordinary habits, which note all that a timer could disturb.

`python habits.py FRAMEWORK SEED...` forks each job without a timer and with one. Each appends its
notes to a file as it goes, so that any way to end leaves them.
"""

import copy
import gc
import json
import logging
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch._dynamo  # Once, and not in each job
from torch.utils.data import DataLoader, Dataset

import lightning_cudatime

STEPS, LAST_STEP, STEP_SECONDS = 60, 50, 0.02  # Long enough for a burst of samples
FORK = multiprocessing.get_context("fork")
GETPROFILE = sys.getprofile


# Habits. Each is called in every step, and gives what it has seen.


def pool(step):
    if step % 25 == 3:
        workers = FORK.Pool(2)
        results = workers.map(abs, [-step, 1])
        workers.close()  # Under Lightning's handler of SIGTERM, `terminate` can hang.
        workers.join()
        return results
    return None


def ended_child(step):
    if step % 3 == 0:
        child = FORK.Process(target=time.sleep, args=(0.05,))
        child.start()
        child.terminate()
        child.join()


def fork(step):
    if step % 5:
        return None
    if not (child := os.fork()):
        os._exit(step)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def alarm(step):
    """It strikes while the job makes garbage. One that is lost ends the loop after two seconds."""

    def give_up(*_):
        raise TimeoutError

    earlier, end, garbage = signal.signal(signal.SIGALRM, give_up), time.time() + 2, []
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002 + step * 5e-5)
        while time.time() < end:
            garbage.append([[] for _ in range(50)])
    except TimeoutError:
        return "timed out"
    finally:
        signal.signal(signal.SIGALRM, earlier)


def swapped_handlers(step):
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    earlier = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    for number, handler in earlier.items():
        signal.signal(number, handler or signal.SIG_DFL)


def thread(step):
    drawn = []
    helper = threading.Thread(target=lambda: drawn.append(random.random()))
    helper.start()
    helper.join()
    return drawn


def saved_profile_hook(step):
    events, earlier = [], sys.getprofile()
    sys.setprofile(lambda _, event, called: called is abs and events.append(event))
    abs(step)
    sys.setprofile(earlier)
    return events


def recursion_to_the_limit(step):
    def depth():
        try:
            return depth() + 1
        except RecursionError:
            return 0

    return depth() > 500


def workers(step):
    """The loader has two."""


HABITS = [
    *(pool, ended_child, fork, alarm, swapped_handlers),
    *(thread, saved_profile_hook, recursion_to_the_limit, workers),
]


# Ways to end


def finish():
    pass


def exception():
    raise KeyError("a bad batch")


def exit_with_3():
    sys.exit(3)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def chained_sigterm():
    def clean_up(number, frame):
        if callable(earlier):
            return earlier(number, frame)
        signal.signal(number, earlier)
        return signal.raise_signal(number)

    earlier = signal.signal(signal.SIGTERM, clean_up)
    sigterm()


ENDINGS = [finish, exception, exit_with_3, ctrl_c, sigterm, chained_sigterm]


def name_of(thing):
    return getattr(thing, "__qualname__", type(thing).__qualname__)


def state_of_the_process():
    signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    (caught,) = re.findall(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())  # By C too
    hooks = sys.gettrace(), sys.excepthook, sys.unraisablehook, threading.excepthook
    levels = [logging.getLogger(name).level for name in ("", "pytorch_lightning", "transformers")]
    return {
        "handlers": {
            number: name_of(it) if callable(it) else it for number, it in handlers.items()
        },
        "caught": [number for number in handlers if int(caught, 16) >> (number - 1) & 1],
        "wakeup": wakeup,
        "hooks": [*map(name_of, hooks), sys.getprofile is GETPROFILE],
        "Python in the collector": [name_of(it) for it in gc.callbacks if hasattr(it, "__code__")],
        "log levels": levels,
    }


class Job:
    def __init__(self, seed, notes):
        chance = random.Random(seed)
        self.habits = {HABITS[seed % len(HABITS)], *chance.sample(HABITS, 3)}
        self.ending, self.notes, self.step = ENDINGS[seed % len(ENDINGS)], notes, 0
        self.workers = 2 * (workers in self.habits)

    def note(self, name, value):
        with self.notes.open("a") as file:
            print(json.dumps([name, value]), file=file)

    def take_step(self, model):
        time.sleep(STEP_SECONDS)
        for habit in (habit for habit in HABITS if habit in self.habits):
            self.note(habit.__name__, habit(self.step))
        self.note("weights", [weight.tolist() for weight in model.parameters()])
        self.note("random", [random.random(), np.random.rand(), torch.rand(()).item()])
        self.note("process", state_of_the_process())
        self.step += 1
        if self.step == LAST_STEP:
            self.ending()


class Rows(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return {"x": torch.rand(4) + random.random()}


def recording(base, job):
    """A callback with a state, which notes each call of a hook, and what a copy of it holds."""

    def hook(name):
        def note_call(self, *_, **__):
            self.calls += 1
            state = {name: it for name, it in vars(self).items() if not name.startswith("log")}
            job.note(name, [self.calls, pickle.dumps(copy.deepcopy(state)).hex()])

        return note_call

    hooks = {name: hook(name) for name in vars(base) if name.startswith("on_")}
    return type("Records", (base,), {"calls": 0, **hooks})()


def under_lightning(job, is_timed):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            job.take_step(self)
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    timers = [lightning_cudatime.CudaIterationTimer(dirpath="run")] if is_timed else []
    callbacks = [*timers, recording(pl.Callback, job)]
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks)
    trainer.fit(Model(), DataLoader(Rows(), shuffle=True, num_workers=job.workers))


def in_a_loop(job, is_timed):
    model, loader = torch.nn.Linear(4, 1), DataLoader(Rows(), shuffle=True, num_workers=job.workers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    timer = lightning_cudatime.LoopTimer(model, dirpath="run") if is_timed else None
    with timer or nullcontext():
        for batch in timer.wrap(loader) if timer else loader:
            job.take_step(model)
            model(batch["x"]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def under_transformers(job, is_timed):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from lightning_cudatime.integrations.transformers import CudaIterationCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            job.take_step(self)
            job.note("history", [entry["step"] for entry in trainer.state.log_history])
            return {"loss": super().forward(x).square().mean()}

    settings = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "use_cpu": True}
    settings |= {"logging_steps": 7, "save_steps": 20, "dataloader_num_workers": job.workers}
    timers = [CudaIterationCallback(dirpath="run")] if is_timed else []
    callbacks = [recording(TrainerCallback, job), *timers, recording(TrainerCallback, job)]
    arguments = TrainingArguments("output", report_to=[], **settings)
    trainer = Trainer(Model(4, 1), arguments, train_dataset=Rows(), callbacks=callbacks)
    trainer.train()


FRAMEWORKS = {"lightning": under_lightning, "loop": in_a_loop, "transformers": under_transformers}


def play(framework, seed, folder, is_timed):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    job = Job(seed, Path("notes"))
    try:
        FRAMEWORKS[framework](job, is_timed)
    finally:
        job.note("afterwards", [state_of_the_process(), name_of(sys.getprofile())])
        job.note("collector", len(gc.callbacks))
        job.note("random", [random.random(), np.random.rand(), torch.rand(()).item()])


def main(framework, *seeds):
    torch.set_num_threads(1)
    if framework == "transformers":
        import transformers.trainer  # noqa: F401 (Once, and not in each job)
    for seed in map(int, seeds):
        for is_timed in (False, True):
            folder = Path(f"{seed}-{'timed' if is_timed else 'untimed'}")
            folder.mkdir()
            job = FORK.Process(target=partial(play, framework, seed, folder, is_timed))
            job.start()
            while job.is_alive():  # `join` would also wait for workers that have outlived it.
                time.sleep(0.02)
            Job(seed, folder / "notes").note("exit status", job.exitcode)


if __name__ == "__main__":
    main(*sys.argv[1:])
