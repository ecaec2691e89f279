"""The stand-in's own rules for several devices and NCCL. Each scenario calls it through ctypes, in a process of its own."""

import ctypes
import math
import multiprocessing
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import pytest
from machine import Outcome

BROKEN_RULE = 70
INVALID_DEVICE, NOT_READY, ILLEGAL_ADDRESS = 101, 600, 700
SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6
FLOAT32, SUM = 7, 0
ADD_ONE = b"""struct Arguments { float* x; };
extern "C" __global__ void __launch_bounds__(32) run(Arguments a) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (threadIdx.x == 0) *a.x += 1;
}"""


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


class LaunchConfig(ctypes.Structure):
    _fields_ = [("sizes", c_uint * 6), ("shared", c_uint), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint)]


@cache
def library(function):
    return ctypes.CDLL({"cu": "libcuda.so.1", "nc": "libnccl.so.2", "nv": "libnvrtc.so"}[function[:2]])


def status(function, *arguments):
    """An integer goes in a whole register, so it serves for a size and an address too."""
    widened = [c_size_t(argument) if isinstance(argument, int) else argument for argument in arguments]
    return getattr(library(function), function)(*widened)


def call(function, *arguments):
    assert status(function, *arguments) == 0, function


def made(function, *arguments):
    """The handle or the number that a call writes to its first argument."""
    result = c_size_t()
    call(function, byref(result), *arguments)
    return result.value


@cache
def cubin():
    program = made("nvrtcCreateProgram", ADD_ONE, None, 0, None, None)
    call("nvrtcCompileProgram", program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90"))
    size = c_size_t()
    call("nvrtcGetCUBINSize", program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    call("nvrtcGetCUBIN", program, image)
    return image


class Card:
    """A stream of one device. Its methods make the device current."""

    def __init__(self, ordinal):
        self.context = made("cuDevicePrimaryCtxRetain", ordinal)
        self.bind()
        self.stream = made("cuStreamCreate", 1)
        self.communicator = None

    def bind(self):
        call("cuCtxSetCurrent", self.context)

    def give(self, function, *arguments):
        self.bind()
        call(function, *arguments, self.stream)

    def floats(self, *values):
        self.bind()
        address = made("cuMemAlloc_v2", 4 * len(values))
        self.give("cuMemcpyHtoDAsync_v2", address, (c_float * len(values))(*values), 4 * len(values))
        return address

    def read(self, address, count=1):
        values = (c_float * count)()
        self.give("cuMemcpyDtoHAsync_v2", values, address, 4 * count)
        return list(values)

    def query(self):
        self.bind()
        return status("cuStreamQuery", self.stream)

    def record(self):
        self.bind()
        event = made("cuEventCreate", 0)
        self.give("cuEventRecord", event)
        return event

    def wait_for(self, other):
        event = other.record()
        self.bind()
        call("cuStreamWaitEvent", self.stream, event, 0)

    def fetch(self, to, sender, source):
        self.give("cuMemcpyPeerAsync", to, self.context, source, sender.context, 4)

    def load(self):
        self.bind()
        return made("cuModuleGetFunction", made("cuModuleLoadData", cubin()), b"run")

    def add_one(self, address, function=None, overlaps=False):
        function = function or self.load()
        overlap = ctypes.create_string_buffer(struct.pack("iii", 6, 0, 1), 72)
        config = LaunchConfig((1, 1, 1, 32, 1, 1), 0, self.stream, ctypes.addressof(overlap), overlaps)
        argument = c_size_t(address)
        self.bind()
        call("cuLaunchKernelEx", byref(config), function, (c_void_p * 1)(ctypes.addressof(argument)), None)

    def capture(self, work):
        self.bind()
        call("cuStreamBeginCapture_v2", self.stream, 1)
        work()
        graph = c_void_p()
        call("cuStreamEndCapture", self.stream, byref(graph))
        executable = made("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)
        return executable

    def join(self, unique, ranks, rank):
        self.bind()
        self.communicator = c_void_p()
        return status("ncclCommInitRank", byref(self.communicator), ranks, unique, rank)

    def reduce(self, send, receive, count=1):
        self.give("ncclAllReduce", send, receive, count, FLOAT32, SUM, self.communicator)

    def gather(self, send, receive, count=1):
        self.give("ncclAllGather", send, receive, count, FLOAT32, self.communicator)

    def async_error(self):
        error = c_int()
        call("ncclCommGetAsyncError", self.communicator, byref(error))
        return error.value


def unique_id():
    unique = UniqueId()
    call("ncclGetUniqueId", byref(unique))
    return unique


def on_threads(cards, work):
    """Runs `work(card, rank)` on a new thread for each card, all at once."""
    pools = [ThreadPoolExecutor(1) for _ in cards]
    futures = [pool.submit(work, cards[rank], rank) for rank, pool in enumerate(pools)]
    return [future.result() for future in futures]


def joined(ranks):
    cards = [Card(ordinal) for ordinal in range(ranks)]
    unique = unique_id()
    assert on_threads(cards, lambda card, rank: card.join(unique, ranks, rank)) == [0] * ranks
    return cards


def reduce_once(card, rank):
    x = card.floats(rank + 1)
    card.reduce(x, x)
    return x


def blocks(work):
    """Gives the thread, which is still inside `work`."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    time.sleep(0.1)
    assert thread.is_alive()
    return thread


@pytest.fixture
def play(capfd):
    def child(scenario, switches):
        os.environ.update({f"STANDIN_{name.upper()}": str(value) for name, value in switches.items()})
        scenario()
        # As a C program ends, with the libraries' destructors.
        ctypes.CDLL(None).exit(0)

    def run(scenario, **switches):
        process = multiprocessing.get_context("fork").Process(target=child, args=(scenario, switches))
        process.start()
        process.join(60)
        process.kill()
        process.join()
        return Outcome(process.exitcode, *capfd.readouterr())

    return run


def breaks(outcome, rule):
    assert outcome.code == BROKEN_RULE and rule in outcome.errors, outcome.errors


# Devices.


def test_each_device_has_its_own_settings_and_uuid(play):
    def scenario():
        assert made("cuDeviceGetCount") == 3
        assert status("cuDeviceGet", byref(c_int()), 3) == INVALID_DEVICE
        assert [made("cuDeviceGetAttribute", 75, ordinal) for ordinal in range(3)] == [9, 8, 8]
        uuids = [ctypes.create_string_buffer(16) for _ in range(3)]
        free = []
        for ordinal in range(3):
            call("cuDeviceGetUuid_v2", uuids[ordinal], ordinal)
            Card(ordinal).floats(1)
            free.append(made("cuMemGetInfo_v2", byref(c_size_t())))
        assert len({uuid.raw for uuid in uuids}) == 3
        assert free == [(megabytes << 20) - 4 for megabytes in (1, 2, 3)]

    play(scenario, devices=3, sm="90,80", free_mb="1,2,3").succeeds()


def blas_handle(card):
    card.bind()
    return made("cublasCreate_v2")


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda a, b: call("cuMemsetD8Async", b.floats(1), 0, 4, a.stream), "a stream of device 0, while device 1 is current"),
        (lambda a, b: b.give("cuEventRecord", a.record()), "an event of device 0"),
        (lambda a, b: b.give("cuGraphLaunch", a.capture(lambda: None)), "a graph of device 0"),
        (lambda a, b: b.add_one(b.floats(1), a.load()), "a function of device 0"),
        (lambda a, b: call("cublasSetStream_v2", blas_handle(a), b.stream), "another device's stream"),
        (lambda a, b: b.give("cublasDestroy_v2", blas_handle(a)), "a handle of device 0"),
        (lambda a, b: b.give("cuMemcpyDtoDAsync_v2", b.floats(1), a.floats(1), 4), "touches another device's memory"),
        (lambda a, b: b.add_one(a.floats(1)), "a kernel touches another device's memory"),
        (lambda a, b: b.give("cuMemFreeAsync", a.floats(1)), "a free of another device's memory"),
        (lambda a, b: b.fetch(b.floats(1), a, b.floats(1)), "cuMemcpyPeerAsync touches another device's memory"),
    ],
)
def test_what_belongs_to_one_device_is_refused_on_another(play, mistake, rule):
    breaks(play(lambda: mistake(Card(0), Card(1))), rule)


def test_a_cubin_suits_its_device(play):
    breaks(play(lambda: Card(1).load(), sm="90,120"), "a cubin for sm_90 on a device that is sm_120")


def test_a_wait_for_a_device_spoils_only_that_devices_captures(play):
    def scenario(ordinal):
        def synchronize(card, _):
            card.bind()
            call("cuCtxSynchronize")

        other = Card(ordinal)
        Card(0).capture(lambda: on_threads([other], synchronize))

    play(lambda: scenario(1)).succeeds()
    breaks(play(lambda: scenario(0)), "while any thread is capturing")


def test_a_captured_2d_copy_moves_rows_between_pitches(play):
    def scenario(to_pitch):
        card = Card(0)
        source, target = card.floats(1, 2, 3, 4), card.floats(*[0] * 6)
        side = "QQQQQQQ"  # x, y, the type of memory, host, device, array, pitch
        copy = struct.pack(side + side + "QQ", 0, 0, 2, 0, source, 0, 8, 4, 0, 2, 0, target, 0, to_pitch, 8, 2)
        card.give("cuGraphLaunch", card.capture(lambda: card.give("cuMemcpy2DAsync_v2", copy)))
        assert card.read(target, 6) == [0, 1, 2, 0, 3, 4]

    play(lambda: scenario(12)).succeeds()
    breaks(play(lambda: scenario(8)), "wider than their pitch")
    breaks(play(lambda: scenario(16)), "outside an allocation")


# The order between streams.


def hand_over(ordinal, before, after):
    sender, receiver = Card(0), Card(ordinal)
    source, target = sender.floats(7), receiver.floats(0)
    before(sender, receiver)
    receiver.fetch(target, sender, source)
    after(receiver, sender)
    sender.give("cuMemsetD8Async", source, 0, 4)
    assert receiver.read(target) == [7]


def by_event(first, second):
    second.wait_for(first)


def by_host(first, _):
    first.give("cuStreamSynchronize")


def by_early_event(first, second):
    second.wait_for(first)
    first.floats(1)


@pytest.mark.parametrize("ordinal", [0, 1])
def test_a_peer_copy_is_ordered_both_ways(play, ordinal):
    play(lambda: hand_over(ordinal, by_event, by_event)).succeeds()
    play(lambda: hand_over(ordinal, by_host, by_host)).succeeds()
    breaks(play(lambda: hand_over(ordinal, by_early_event, by_event)), "a peer copy is not ordered after")
    breaks(play(lambda: hand_over(ordinal, by_event, lambda *_: None)), "not ordered after a peer copy")


def test_pinned_memory_is_left_alone_until_the_host_has_waited(play):
    def scenario(*steps):
        card = Card(0)
        target = card.floats(0)
        pinned = made("cuMemHostAlloc", 4, 0)
        early = card.record()
        card.give("cuMemcpyHtoDAsync_v2", target, pinned, 4)
        late = card.record()
        actions = {
            "wait too early": lambda: call("cuEventSynchronize", early),
            "wait": lambda: call("cuEventSynchronize", late),
            "change": lambda: ctypes.memset(pinned, 1, 4),
            "free": lambda: call("cuMemFreeHost", pinned),
        }
        for step in steps:
            actions[step]()

    play(lambda: scenario("wait", "change", "wait", "free")).succeeds()
    breaks(play(lambda: scenario("wait too early", "change", "wait")), "pinned memory is changed")
    breaks(play(lambda: scenario("wait too early", "free")), "pinned memory is freed")


@pytest.mark.parametrize(("uploaded_floats", "chain"), [(1, 4), (20_000, 6)])
def test_chunks_overlap_unless_the_host_waits(play, uploaded_floats, chain):
    def scenario():
        first, second = Card(0), Card(1)
        source, target = first.floats(0), second.floats(0)
        for _ in range(3):
            first.add_one(source)
            second.wait_for(first)
            second.fetch(target, first, source)
            first.wait_for(second)
            second.add_one(target)
            second.floats(*[0] * uploaded_floats)
        assert second.read(target) == [4]

    outcome = play(scenario, trace=1).succeeds()
    assert f"standin: 2 devices, 0 collectives (0 replayed), 3 peer copies, longest chain of {chain} launches\n" in outcome.errors
    assert outcome.count("launches") == 6


# NCCL.


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_collectives_give_right_results_directly_and_replayed(play, ranks):
    def work(card, rank):
        x, y = card.floats(rank, 1), card.floats(*[0] * 2 * ranks)
        total = sum(range(ranks))
        card.gather(x, y, 2)
        assert card.read(y, 2 * ranks) == [value for other in range(ranks) for value in (other, 1)]

        def in_place():
            card.reduce(x, y + 8 * rank, 2)
            card.gather(y + 8 * rank, y, 2)
            card.reduce(y, y, 2 * ranks)

        graph = card.capture(in_place)
        card.give("cuGraphLaunch", graph)
        card.give("cuGraphLaunch", graph)
        card.add_one(y)
        assert card.read(y, 2) == [total * ranks + 1, ranks * ranks]
        assert (card.query(), card.async_error()) == (0, 0)
        call("cuGraphExecDestroy", graph)
        call("ncclCommDestroy", card.communicator)

    def scenario():
        cubin()
        on_threads(joined(ranks), work)

    errors = play(scenario, trace=1).succeeds().errors
    assert (f"{ranks} devices, 7 collectives (6 replayed), 0 peer copies, longest chain of 1 launches" in errors) == (ranks > 1)


def test_a_sum_depends_on_its_place_and_not_on_the_rank(play):
    def work(card, rank):
        x = card.floats(*[(1e8, -1e8, 1)[rank]] * 3)
        card.reduce(x, x, 3)
        return card.read(x, 3)

    def scenario():
        assert on_threads(joined(3), work) == [[0, 0, 1]] * 3

    play(scenario).succeeds()


def test_starting_a_communicator_can_fail(play):
    def start(ordinals, expected, counts=(2, 2)):
        unique = unique_id()
        cards = [Card(ordinal) for ordinal in ordinals]
        assert on_threads(cards, lambda card, rank: card.join(unique, counts[rank], rank)) == [expected] * 2

    def has_no_version():
        assert status("ncclGetVersion", byref(c_int())) != 0

    play(lambda: start([1, 1], INVALID_USAGE)).succeeds()
    play(lambda: start([0, 1], SYSTEM_ERROR), nccl_init_error=1).succeeds()
    play(lambda: blocks(lambda: Card(0).join(unique_id(), 1, 0)), nccl_init_hangs=1).succeeds()
    play(has_no_version, nccl=0).succeeds()
    breaks(play(lambda: start([0, 1], 0, counts=(2, 3))), "disagree on the count of ranks")


def replay(card, x):
    card.give("cuGraphLaunch", card.capture(lambda: card.reduce(x, x)))


@pytest.mark.parametrize(
    ("other", "rule"),
    [
        (lambda card, x: card.reduce(x, x, 2), "rank 1 makes ncclAllReduce of 2 elements"),
        (lambda card, x: card.gather(x + 4, x), "rank 1 makes ncclAllGather"),
        (replay, "some ranks have captured"),
    ],
)
def test_ranks_make_the_same_collectives(play, other, rule):
    def work(card, rank):
        if rank == 0:
            reduce_once(card, rank)
        else:
            other(card, card.floats(1, 2))

    breaks(play(lambda: on_threads(joined(2), work)), rule)


def end(card, how):
    call(how, card.communicator)


def replay_after_abort(card, x):
    graph = card.capture(lambda: card.reduce(x, x))
    end(card, "ncclCommAbort")
    card.give("cuGraphLaunch", graph)


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda a, b, x: a.reduce(x, x, 5), "outside an allocation"),
        (lambda a, b, x: a.gather(x, x, 3), "outside an allocation"),
        (lambda a, b, x: a.reduce(x, b.floats(1)), "touches another device's memory"),
        (lambda a, b, x: (a.bind(), a.reduce(x, made("cuMemAllocAsync", 4, a.stream))), "a pool's memory"),
        (lambda a, b, x: a.reduce(x, x + 4, 2), "buffers that overlap"),
        (lambda a, b, x: a.gather(x + 4, x), "buffers that overlap"),
        (lambda a, b, x: b.give("ncclAllReduce", x, x, 1, FLOAT32, SUM, a.communicator), "a communicator of device 0"),
        (lambda a, b, x: call("ncclAllReduce", x, x, 1, FLOAT32, SUM, a.communicator, b.stream), "a stream of device 1"),
        (lambda a, b, x: (a.reduce(x, x), reduce_once(b, 1)), "one thread enqueues a collective for two ranks"),
        (lambda a, b, x: (a.reduce(x, x), a.add_one(x, overlaps=True)), "a dependent launch directly after a collective"),
        (lambda a, b, x: (end(a, "ncclCommAbort"), a.async_error()), "has been aborted"),
        (lambda a, b, x: (end(a, "ncclCommDestroy"), a.reduce(x, x)), "has been destroyed"),
        (lambda a, b, x: (a.capture(lambda: a.reduce(x, x)), end(a, "ncclCommDestroy")), "while a graph holds"),
        (lambda a, b, x: replay_after_abort(a, x), "a replay of a collective on a communicator that has been aborted"),
    ],
)
def test_a_wrong_use_of_a_communicator_is_refused(play, mistake, rule):
    def scenario():
        a, b = joined(2)
        mistake(a, b, a.floats(1, 2, 3, 4))

    breaks(play(scenario), rule)


def test_a_stream_is_stuck_until_the_late_rank_comes(play):
    def scenario():
        early, late = joined(2)
        x = reduce_once(early, 0)
        early.add_one(x)
        event = early.record()
        assert early.query() == NOT_READY
        waiter = blocks(lambda: (early.bind(), call("cuEventSynchronize", event)))
        on_threads([late], reduce_once)
        waiter.join()
        assert early.read(x) == [3]

    play(scenario).succeeds()


@pytest.mark.parametrize(("switch", "error"), [("nccl_stall_after", 0), ("nccl_error_after", REMOTE_ERROR)])
def test_each_rank_of_a_stalled_collective_is_stuck_until_its_own_abort(play, switch, error):
    def work(card, rank):
        x = reduce_once(card, rank)
        assert (card.read(x), card.async_error()) == ([3], 0)
        return x

    def scenario():
        cards = joined(2)
        addresses = on_threads(cards, work)
        on_threads(cards, lambda card, rank: replay(card, addresses[rank]))
        for card, x in zip(cards, addresses, strict=True):
            assert (card.query(), card.async_error()) == (NOT_READY, error)
            waiter = blocks(lambda card=card: card.give("cuStreamSynchronize"))
            reader = blocks(lambda card=card, x=x: card.read(x))
            # That thread has no context.
            on_threads([card], lambda aborted, _: end(aborted, "ncclCommAbort"))
            waiter.join()
            reader.join()
            assert card.query() == 0 and math.isnan(card.read(x)[0])

    play(scenario, **{switch: 1}).succeeds()


def test_a_failed_device_leaves_the_others_stuck(play):
    def work(card, rank):
        card.add_one(card.floats(0))
        reduce_once(card, rank)

    def scenario():
        cubin()
        cards = joined(2)
        on_threads(cards, work)
        assert [card.query() for card in cards] == [NOT_READY, ILLEGAL_ADDRESS]

    play(scenario, fault_after=0, fault_device=1).succeeds()


def test_the_process_exits_while_an_enqueue_blocks(play):
    def scenario():
        (card,) = joined(1)
        x = reduce_once(card, 0)
        blocks(lambda: card.reduce(x, x))
        blocks(lambda: replay(card, x))

    play(scenario, nccl_blocks_after=1).succeeds()
