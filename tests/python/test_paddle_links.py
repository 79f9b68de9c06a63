"""Bytes between Paddle's ranks. Each test has a network of its own."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from channels import kill_within_a_message
from paddle_ranks import notices, paddle, run_joined, with_paddle

import shardkeep as sk

pytestmark = pytest.mark.heavy

MiB = 1 << 20


def side():
    from shardkeep._frameworks import roll_call
    from shardkeep._frameworks.paddle import group

    roll_call.GRACE = 2
    made = group.side_group(None)
    made.sum(bytearray(8), "a test", 60)
    return made


def noise(sender, receiver, size):
    return np.frombuffer(np.random.default_rng([sender, receiver, size]).bytes(size), "uint8")


def swap(way, rank, peers, sizes, timeout=60):
    sent = [(peer, memoryview(noise(rank, peer, size))) for size in sizes for peer in peers]
    received = [(peer, memoryview(bytearray(size))) for size in sizes for peer in peers]
    way.exchange(sent, received, "a test", timeout)
    for peer, buffer in received:
        assert np.array_equal(buffer, noise(peer, rank, len(buffer)))


def own_sockets(*state):
    """The local and remote address of each, but for the job's store."""
    table = subprocess.check_output(["ss", "-Htnp", *state], text=True).splitlines()
    lines = (line for line in table if f"pid={os.getpid()}," in line)
    pairs = {tuple(re.findall(r"\S+:[\d*]+\b|\S+:\*", line)[:2]) for line in lines}
    port = os.environ["PADDLE_MASTER"].rpartition(":")[2]
    return {pair for pair in pairs if not any(end.endswith(f":{port}") for end in pair)}


def in_order(rank):
    group = side()
    channel, others = group.open_channel("a test", 60), {0, 1, 2} - {rank}
    before = own_sockets()
    group.sum(bytearray(8), "a test", 60)
    if rank < 2:
        swap(group, rank, [1 - rank], [3])
        assert len(own_sockets() - before) == 2
    group.sum(bytearray(8), "a test", 60)
    assert rank < 2 or own_sockets() == before
    group.sum(bytearray(8), "a test", 60)

    done = []
    sizes = [1, 33 * MiB + 5, 16 * MiB, *range(2, 50)]
    beside = threading.Thread(target=lambda: done.append(swap(channel, rank, others, sizes)))
    beside.start()
    time.sleep(1.5 * (rank == 2))  # A peer that is only late is waited for.
    for size in range(1, 20):
        swap(group, rank, sorted(others), [size, 100 + size])
        paddle.distributed.all_reduce(total := paddle.to_tensor([rank + size]))
        assert total.item() == 3 + 3 * size
    beside.join()
    assert done


@with_paddle
def test_buffers_arrive_in_order_beside_training_over_connections_made_on_demand():
    run_joined(3, in_order)


def over_ipv6(rank):
    os.environ["PADDLE_CURRENT_ENDPOINT"] = "::1:1"
    paddle.distributed.parallel._global_parallel_env = None
    channel = side().open_channel("a test", 60)
    assert channel.address.startswith("tcp://[::1]:")
    swap(channel, rank, [1 - rank], [5])
    if rank == 1:
        return channel.close()
    with pytest.raises(sk.TimedOutError, match=r"rank 1.*the connection is lost"):
        return swap(channel, rank, [1], [5], 3600)


@with_paddle
def test_the_ranks_addresses_may_be_ipv6():
    run_joined(2, over_ipv6)


def dying_in_a_message(rank, dying):
    channel, processes = side().open_channel("a test", 60), []
    paddle.distributed.all_gather_object(processes, os.getpid())
    return kill_within_a_message(channel, rank, processes, dying, 512 * MiB)


@pytest.mark.parametrize("dying", [0, 1], ids=["receiver", "sender"])
@with_paddle
def test_a_rank_that_dies_in_the_middle_of_a_message_holds_up_nobody(dying):
    assert run_joined(2, dying_in_a_message, dying, may_die=[dying])[1 - dying] == "failed"


def closing(rank):
    from shardkeep._frameworks.paddle import links

    links._SILENCE = 2
    group, peers = side(), [1 - rank]

    def fails(channel, why, timeout=3600, sizes=(9,)):
        with pytest.raises(sk.TimedOutError, match=f"a test failed at rank {1 - rank} .*{why}"):
            swap(channel, rank, peers, sizes, timeout)

    # Rank 0 is woken by its own close, and rank 1 finds nothing to connect to.
    channel = group.open_channel("a test", 60)
    if rank == 0:
        threading.Timer(0.3, channel.close).start()
        fails(channel, "this rank has closed")
    paddle.distributed.barrier()
    fails(channel, "the connection is lost" if rank else "this rank has closed")

    # What comes after a timeout is not written.
    channel, room = group.open_channel("a test", 60), bytearray(9)
    if rank == 0:
        with pytest.raises(sk.TimedOutError, match=r"rank 1 \(the timeout is 0.3 s\)"):
            channel.exchange([], [(1, memoryview(room))], "a test", 0.3)
    paddle.distributed.barrier()
    if rank == 1:
        with pytest.raises(sk.TimedOutError, match="the connection is lost"):
            channel.exchange([(0, memoryview(b"too late!"))], [], "a test", 3600)
    paddle.distributed.barrier()
    assert room == bytes(9)

    fails(group.open_channel("a test", 60), "", sizes=[9 + rank])

    # A loader's worker has the connections too. It may close its own, and hides no close.
    channel, (wait, wake) = group.open_channel("a test", 60), os.pipe()
    swap(channel, rank, peers, [9])
    for stays in (False, True):
        if (worker := os.fork()) == 0:
            os.close(wake)
            os.read(wait, 1) if stays else channel.close()
            os._exit(0)
        assert stays or os.waitpid(worker, 0)[1] == 0
    swap(channel, rank, peers, [9])
    if rank == 0:
        channel.close()
    else:
        fails(channel, "the connection is lost")


@with_paddle
def test_a_close_or_a_timeout_ends_the_waits_of_both_sides():
    run_joined(2, closing)


def staying_away(rank):
    group = side()
    if rank != 3:
        with pytest.raises(sk.TimedOutError, match=r"^rank 3 did not arrive at a test"):
            if rank == 2:
                group.sum(bytearray(8), "a test", 3600)
            swap(group, rank, [3], [9], 3600 if rank else 0.5)
    paddle.distributed.barrier()
    group.sum(bytearray(8), "the next call", 60)
    swap(group, rank, [3 - rank], [9])


@with_paddle
def test_all_ranks_name_the_one_that_stays_away_from_an_exchange_and_then_go_on():
    run_joined(4, staying_away)


def among_strays(rank):
    import zmq

    group = side()
    channel = group.open_channel("a test", 60)
    addresses = [links.address.removeprefix("tcp://").split() for links in (group._links, channel)]
    assert {own for own, _ in own_sockets("-l")} == {own for own, _ in addresses}
    assert all(own.startswith("127.0.0.1:") for own, _ in addresses)
    strays = []
    for (own, _), (_, other_password) in zip(addresses, reversed(addresses), strict=True):
        old_protocol = bytes([2, 0, ord("1") - rank, 10, 0]) + b"nine byte"
        for words in (b"", b"GET / HTTP/1.1\r\n\r\n", old_protocol):
            strays.append(socket.create_connection(("127.0.0.1", int(own.split(":")[1]))))
            strays[-1].sendall(words)
        for password in (None, b"", other_password.encode()):
            stray = zmq.Context.instance().socket(zmq.DEALER)
            stray.routing_id, stray.reconnect_ivl = b"%d" % (1 - rank), -1
            if password is not None:
                stray.plain_username, stray.plain_password = b"shardkeep", password or b"?"
            events = stray.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            stray.connect(f"tcp://{own}")
            with contextlib.suppress(zmq.Again):
                stray.send(b"nine byte", zmq.DONTWAIT)
            assert events.poll(20_000), "it was let in"
            strays += [stray, events]
    assert not group._links._inbox.poll(100) and not channel._inbox.poll(100)
    paddle.distributed.barrier()
    for way in (group, channel):
        swap(way, rank, [1 - rank], [9, MiB])


@with_paddle
def test_a_stray_client_neither_gets_in_nor_disturbs():
    run_joined(2, among_strays)


def lacking(rank, folder, without):
    if rank in without:
        sys.modules["zmq"] = None
    seen, state = notices(), {"w": paddle.full([2], 3.0)}
    (memory := folder / f"memory{rank}").mkdir()
    refused = (
        lambda: sk.save(folder / f"disk{rank}", state, node_local=True),
        lambda: sk.load(folder / f"disk{rank}", state, node_local=True),
        lambda: sk.Checkpointer(folder / f"disk{rank}", node_local=True, shared_memory=memory),
        lambda: sk.Checkpointer(folder / "run", replicas=1, shared_memory=memory),
    )
    for call in refused:
        with pytest.raises(sk.InvalidError, match=r"on every machine \(pip install 'pyzmq"):
            call()
    sk.save(folder / "shared", state)
    sk.load(folder / "shared", loaded := {"w": paddle.zeros([2])})
    assert loaded["w"].tolist() == [3, 3] and not own_sockets("-l")
    return [notice for notice in seen if "pyzmq" in notice]


@pytest.mark.parametrize("without", [(0, 1), (1,)])
@with_paddle
def test_without_pyzmq_all_ranks_say_what_to_install_and_the_rest_works(tmp_path, without):
    first, second = run_joined(2, lacking, tmp_path, without)
    assert [notice[:6] for notice in first + second] == ["rank 1"] * (without == (1,))
