"""What `inspect` makes of traces whose every time is planted."""

import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import timelines
from lightning_cudatime.analysis.traces.kernel_names import readable
from saved_runs import command
from timelines import AUTOGRAD, LOOP, Timeline, inspected, of_a_rank


def about(ms):
    """Launches take a hundredth of a millisecond each."""
    return pytest.approx(ms / 1000, abs=6e-5)


def kinds(answer):
    return [finding["kind"] for finding in answer["findings"]]


PARTS = {"compute": "gemm", "communication": "ncclKernel_AllReduce", "copies": "Memcpy HtoD"}


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(st.sampled_from(list(PARTS)), st.integers(0, 40), st.integers(1, 12)), min_size=1
    )
)
def test_each_millisecond_goes_to_the_first_part_that_has_it(work):
    timeline = Timeline()
    for stream, (part, start, length) in enumerate(work):
        category = "gpu_memcpy" if part == "copies" else "kernel"
        timeline.add(category, PARTS[part], start, length, (0, stream))
    span = range(min(it[1] for it in work), max(it[1] + it[2] for it in work))
    busy = [{part for part, start, length in work if 0 <= ms - start < length} for ms in span]
    owners = [next((part for part in PARTS if part in its), "idle") for its in busy]
    expected = {part: owners.count(part) / 1000 for part in (*PARTS, "idle")}
    assert timeline.inspect()["device"] == pytest.approx(expected | {"span": len(span) / 1000})


def test_steps_are_cut_where_the_gpu_reaches_them():
    timeline = Timeline()
    for step in timeline.steps(4):  # The host is through all of them before the GPU has done one.
        timeline.operator([90, 10, 12, 14][step])
    answer = timeline.inspect()
    assert [it["times"]["compute"] for it in answer["steps"]] == list(map(about, [90, 10, 12, 14]))
    assert [it["is_steady"] for it in answer["steps"]] == [False, True, True, True]
    assert answer["usual"]["span"] == about(12)
    assert kinds(answer) == ["compute_bound"]
    assert "aten::mm (100%)" in answer["findings"][0]["message"]


@pytest.mark.parametrize(("fetches", "steps"), [(1, 4), (0, 4), (3, 4)])
def test_steps_without_the_profilers_marks(fetches, steps):
    timeline = Timeline()
    for _ in range(5):
        for _ in range(fetches):
            timeline.fetch(0.01)
        timeline.operator(10)
        with timeline.annotation("Optimizer.step#SGD.step"):
            timeline.operator(2, "aten::add_")
    answer = timeline.inspect()
    assert (len(answer["steps"]), answer["usual"]["compute"]) == (steps, about(12))


def test_last_step_that_is_empty_or_cut_off_is_left_out():
    timeline = Timeline()
    for step in timeline.steps(4):
        for _ in range(2 * (step < 3)):
            timeline.operator(5)
    timeline.events.remove([it for it in timeline.events if it["cat"] == "kernel"][-1])
    assert [it["is_steady"] for it in timeline.inspect()["steps"]] == [True, True, False]


def test_sync_is_named_with_its_idle_time_and_its_function():
    answer = timelines.with_a_sync().inspect()
    (call,) = answer["blocking_calls"]
    assert (call["call"], call["operator"], call["count"]) == (".item()", "aten::item", 1)
    assert call["line"] == {"function": "training_step", "file": "train.py", "line": 40}
    # The first step's 20 ms follow no sync.
    assert (call["seconds"], call["idle"]) == (about(30), about(15))
    assert answer["idle"]["launches"] == about(5)
    assert kinds(answer)[0] == "host_sync"
    assert (
        "`.item()` in `training_step` (train.py:40), once a step"
        in answer["findings"][0]["message"]
    )


def test_sync_costs_no_more_than_the_lead_that_it_has_lost():
    timeline = Timeline()
    timeline.operator(3)
    timeline.item()
    timeline.host(20)
    timeline.operator(3)
    answer = timeline.inspect()
    assert (answer["idle"]["blocking"], answer["idle"]["launches"]) == (about(3), about(17))
    assert kinds(answer) == ["launch_bound", "host_sync"]


def test_idle_time_goes_to_the_sync_that_waited_and_not_to_the_last():
    timeline = Timeline()
    timeline.operator(30)
    for name in ("a.py(1): first", "a.py(9): second"):
        with timeline.function(name):
            timeline.item()
    timeline.host(10)
    timeline.operator(1)
    first, second = timeline.inspect()["blocking_calls"]
    assert (first["line"]["function"], first["idle"], second["idle"]) == (
        "first",
        about(10),
        about(0),
    )


def reading(*operators, kind="DtoH (Device -> Pageable)", size=4):
    def read(timeline, names=operators):
        if not names:
            timeline.copy(kind, size=size)
            return timeline.sync()
        with timeline.span(names[0]):
            return read(timeline, names[1:])

    return read


@pytest.mark.parametrize(
    ("block", "name", "kind"),
    [
        (reading("aten::to", "aten::copy_"), ".cpu()", "host_sync"),
        (reading("aten::is_nonzero", "aten::item"), "if tensor", "host_sync"),
        (reading("aten::index", "aten::nonzero"), "nonzero", "host_sync"),
        (reading("aten::unique"), "a read from the GPU", "host_sync"),
        (reading("aten::to", kind="HtoD (Pageable -> Device)"), "a pageable copy", "host_sync"),
        (
            reading("aten::to", kind="HtoD (Pageable -> Device)", size=10**7),
            "a pageable copy",
            "transfer_bound",
        ),
        (reading("aten::to", kind="HtoD (Pinned -> Device)"), "a blocking copy", "host_sync"),
        (lambda it: it.sync("hipDeviceSynchronize"), "hipDeviceSynchronize", "host_sync"),
        (lambda it: it.sync("cudaMalloc"), "cudaMalloc", "host_sync"),
    ],
)
def test_each_kind_of_blocking_call(block, name, kind):
    timeline = Timeline()
    timeline.operator(30)
    block(timeline)
    timeline.host(10)
    timeline.operator(30)
    answer = timeline.inspect()
    assert [(it["call"], it["count"], it["idle"]) for it in answer["blocking_calls"]] == [
        (name, 1, about(10))
    ]
    assert kinds(answer) == [kind]
    assert ("allocator" in answer["findings"][0]["message"]) == (name == "cudaMalloc")


def test_what_holds_no_launch_up_is_no_blocking_call():
    timeline = Timeline()
    timeline.operator(30)
    timeline.copy("HtoD (Pinned -> Device)", 1)
    timeline.add("cuda_runtime", "cudaEventSynchronize", timeline.now, 20, (100, 9))
    timeline.operator(30)
    timeline.sync("cudaDeviceSynchronize")  # The profiler's own, as it stops
    assert timeline.inspect()["blocking_calls"] == []


@pytest.mark.parametrize(("fetch", "wait"), [(25, 15), (5, 0)])
def test_only_the_fetch_that_the_gpu_waits_for_counts(fetch, wait):
    timeline = Timeline()
    timeline.operator(10)
    for _ in timeline.steps(4):
        timeline.fetch(fetch)
        timeline.operator(10)
    answer = timeline.inspect()
    assert answer["idle"]["loader"] == about(wait)
    assert kinds(answer) == ["input_bound" if wait else "compute_bound"]
    assert answer["findings"][0]["predicted_iter_time"] == (about(10) if wait else None)


def test_fetch_on_another_thread_is_not_the_loops():
    timeline = timelines.with_many_launches()
    timeline.add("user_annotation", "enumerate(DataLoader)#next", 0, 60, (100, 9))
    assert timeline.inspect()["idle"]["loader"] == 0


def test_launches_are_counted_by_module():
    answer = timelines.with_many_launches().inspect()
    assert (answer["launches"], answer["idle"]["launches"]) == (40, about(16))
    assert kinds(answer) == ["launch_bound"]
    assert "Net/Cell (75%) and Net/Head (25%)" in answer["findings"][0]["message"]


def test_backward_counts_for_the_module_of_its_forward():
    timeline = Timeline()
    for sequence, module in enumerate(("Encoder_0", "Decoder_0")):
        with timeline.function(f"nn.Module: {module}"):
            timeline.operator(1, sequence=sequence)
    timeline.thread = AUTOGRAD
    for sequence, ms in ((1, 2), (0, 8)):
        node = "autograd::engine::evaluate_function: MmBackward0"
        with timeline.span(node, args={"Sequence number": sequence}):
            timeline.operator(ms)
    modules = [(it["name"], it["seconds"]) for it in timeline.inspect()["modules"]]
    assert modules == [("Encoder", about(9)), ("Decoder", about(3))]


def test_lightnings_own_sync_is_not_put_down_to_the_line_that_calls_fit():
    timeline = Timeline()
    with (
        timeline.function("train.py(90): <module>"),
        timeline.function("lightning/pytorch/loops/fit_loop.py(200): run"),
    ):
        timeline.operator(5)
        with timeline.function("lightning/fabric/utilities/apply_func.py(130): to_item"):
            timeline.item()
        timeline.operator(5)
    assert timeline.inspect()["blocking_calls"][0]["line"]["function"] == "to_item"


def test_trace_of_2021_with_its_categories_and_call_stacks():
    timeline = timelines.with_a_sync()
    old = {"cpu_op": "Operator", "user_annotation": "Operator", "kernel": "Kernel"}
    old |= {"cuda_runtime": "Runtime", "gpu_memcpy": "Memcpy"}
    stack = "/env/lib/python3.7/site-packages/torch/tensor.py(5): item;train.py(44): <module>"
    timeline.events = [
        it
        | {"cat": old[it["cat"]], "tid": str(it["tid"]), "args": it["args"] | {"Call stack": stack}}
        for it in timeline.events
        if it["cat"] in old
    ]
    (path := timeline.save()).write_text(timeline.text().partition('"traceEvents": ')[2][:-1])
    answer = inspected(path)
    assert (len(answer["steps"]), kinds(answer)[0]) == (4, "host_sync")
    assert answer["blocking_calls"][0]["line"]["line"] == 44


def test_collective_with_its_bytes_bandwidth_and_hidden_share():
    timeline = Timeline(0, 8)
    for _ in timeline.steps(3):
        timeline.operator(10)
        timeline.all_reduce(20, waits=False)
        timeline.operator(5)
        timeline.free[7] = timeline.free[20]
        timeline.operator(1)
    answer = timeline.inspect()
    assert answer["collectives"] == [
        {"name": "all_reduce", "count": 1, "seconds": about(20), "exposed": about(15)}
        | {"bytes": 1e7, "bandwidth": pytest.approx(5e8)}
    ]
    assert kinds(answer) == ["communication_bound"]
    assert "includes any wait for a slower rank" in answer["findings"][0]["message"]
    assert "all_reduce 1 20.00 ms 10 MB 0.50 25%" in command("inspect", "trace.json").words


def job(*timelines):
    for rank, timeline in enumerate(timelines):
        timeline.save(f"job/worker{rank}.json.gz")
    return inspected("job")


def test_rank_that_arrives_last_is_the_straggler():
    answer = job(*(of_a_rank(rank, *((30, 1) if rank == 2 else (10, 21)), 4) for rank in range(4)))
    (finding,) = answer["findings"]
    assert (answer["arrived_last"], finding["kind"], finding["rank"]) == (2, "straggler", 2)
    assert finding["predicted_iter_time"] == about(12)
    assert "Rank 2 arrives last" in command("inspect", "job").words


def test_rank_that_is_last_in_most_steps_and_a_slow_node():
    answer = job(of_a_rank(0, [10, 10, 11], [41, 41, 1]), of_a_rank(1, [50, 50, 10], [1, 1, 2]))
    assert [(it["kind"], it["rank"]) for it in answer["findings"]] == [("straggler", 1)]
    answer = job(*(of_a_rank(rank, *((50, 1) if rank > 1 else (10, 41)), 4) for rank in range(4)))
    assert "rank 2 arrives last at the collectives, with rank 3" in answer["findings"][0]["message"]


def test_long_sync_is_not_blamed_for_later_steps():
    timeline = Timeline()
    for step in timeline.steps(5):
        timeline.operator(500 if step == 0 else 1)
        if step == 0:
            timeline.item()
        timeline.host(19)
        timeline.operator(1)
    answer = timeline.inspect()
    assert (kinds(answer), answer["blocking_calls"]) == (["launch_bound"], [])
    assert "mostly in long pauses" in answer["findings"][0]["message"]


def test_long_first_step_that_comes_again_is_no_warm_up():
    timeline = Timeline(0, 2)
    for step in timeline.steps(8):
        timeline.operator(10)
        if step % 4 == 0:
            timeline.all_reduce(60)
        timeline.operator(1)
    assert kinds(timeline.inspect()) == ["communication_bound"]


def test_collective_kernels_that_are_not_nccls():
    timeline = Timeline()
    timeline.operator(5, name="symm_mem::all_reduce")
    timeline.launch(3, "void (anonymous namespace)::multimem_all_reduce_kernel<float>(float*)")
    assert timeline.inspect()["device"]["communication"] == about(3)


def test_ranks_that_all_wait_are_communication_bound():
    (finding,) = job(of_a_rank(0, 10, 20), of_a_rank(1, 11, 19))["findings"]
    assert (finding["kind"], finding["evidence"]["wait"]) == ("communication_bound", about(19))
    assert "even on the rank that arrives last" in finding["message"]


def test_ranks_that_take_turns_have_no_straggler_and_no_slow_network():
    answer = job(of_a_rank(0, [30, 10, 30], [1, 21, 1]), of_a_rank(1, [10, 30, 10], [21, 1, 21]))
    assert (answer["arrived_last"], kinds(answer)) == (None, ["imbalance"])


def test_traces_of_different_jobs_are_each_read_alone():
    first, second = job(of_a_rank(0, 10, 1), timelines.with_a_sync())
    assert (first["rank"], kinds(second)[0]) == (0, "host_sync")


def test_busiest_of_several_cards_is_taken():
    timeline = Timeline()
    timeline.add("kernel", "small", 0, 1, (0, 7))
    timeline.add("kernel", "large", 5, 9, (1, 7))
    answer = timeline.inspect()
    assert (answer["device"]["span"], answer["operators"][0]["name"]) == (about(9), "large")
    assert answer["notes"] == ["Of the trace's 2 GPUs, this is the busiest: 1."]


def test_host_times_of_a_gpu_job_get_no_verdict():
    timeline = Timeline()
    for _ in timeline.steps(3):
        timeline.fetch(20)
        timeline.add("cpu_op", "aten::mm", timeline.now, 1, (100, LOOP))
        timeline.host(1)
    assert timeline.inspect()["findings"] == []
    assert "no verdict can rest on them" in command("inspect", "trace.json").words
    timeline.header = {}
    assert kinds(timeline.inspect()) == ["input_bound"]


def multiply(matrix):
    return matrix @ matrix


def test_real_trace_of_the_cpu_gives_operators_and_lines():
    matrix = torch.ones(500, 500)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True
    ) as it:
        multiply(matrix)
    it.export_chrome_trace("cpu.json")
    answer = inspected("cpu.json")
    assert set(answer["device"].values()) == {0}
    assert answer["operators"][0]["name"] == "aten::matmul"
    line = multiply.__code__.co_firstlineno
    assert f"multiply (test_inspect.py:{line})" in command("inspect", "cpu.json").words


def test_answer_fits_a_screen_and_names_stay_text():
    timeline = Timeline()
    for step in timeline.steps(40):
        for number in range(20):
            with timeline.function(f"a.py({number}): f"):
                timeline.operator(1 + number, f"my::[red]\x1b[2J{number}")
                timeline.item()
        timeline.host(step)
    lines = command("inspect", timeline.save()).out.splitlines()
    assert len(lines) <= 66
    assert max(map(len, lines)) <= 80
    assert any(r"my::[red]\x1b[2J19" in line for line in lines)


def test_it_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; from lightning_cudatime.cli import main; main()"
    )
    arguments = [sys.executable, "-c", code, "inspect", timelines.with_a_sync().save()]
    assert "host_sync" in subprocess.run(arguments, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
        ("void at::native::(anonymous namespace)::softmax<float, 4>(float*, int)", "softmax"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, "
            "at::native::MulFunctor<float> > >(int)",
            "elementwise_kernel<MulFunctor>",
        ),
        (
            "void cutlass::Kernel2<cutlass_80_gemm_tn>(cutlass_80_gemm_tn::Params)",
            "cutlass_80_gemm_tn",
        ),
        ("_ZN2ck11kernel_convINS_4GridEEEvPf", "kernel_conv"),
        ("Memcpy HtoD (Pinned -> Device)", "Memcpy HtoD"),
        ("<>", "<>"),
    ],
)
def test_kernels_name_is_made_readable(name, short):
    assert readable(name) == short
