"""Paddle's tensors on a device. The same code runs on a GPU, and on a stand-in for one."""

import numpy as np
import pytest
from paddle_ranks import paddle
from paddle_states import bits_of, net, same, stored_bits
from stand_in_cuda import NAME, anywhere, apart, on

import shardkeep as sk

pytestmark = pytest.mark.heavy

MIB = 1 << 20


def assortment(seed):
    generator = np.random.default_rng(seed)

    def noise(*shape, dtype="float32"):
        return paddle.to_tensor(generator.integers(-99, 99, shape).astype(dtype))

    flat, tied = noise(5000), noise(70, 30)
    state = {
        "large": noise(3 * MIB + 5),
        "transposed": noise(2100, 2101).T,  # More than the buffer on the device.
        "permuted": noise(8, 9, 10, 11).transpose([0, 3, 2, 1]),
        "every_third": noise(999, dtype="uint16")[1::3],
        "odd_bytes": noise(41, 7, dtype="int8")[:, 2:5],
        "wide": noise(33, 5, dtype="complex128").T,
        "scalar": noise(dtype="int64"),
        "empty": noise(0, 3),
        "front": flat[:1000],
        "back": flat[1000:].reshape([40, 100]),
        "tied": tied,
        "twin": tied,
        "on_host": noise(30_000).cpu(),
    }
    small = (noise(3 + n % 4, dtype=("uint8", "float64")[n % 2]) for n in range(200))
    return state | {f"small{n}": tensor for n, tensor in enumerate(small)}


def bits(state):
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


def round_trips(path):
    """The first save and load check themselves. The second ones are on their own."""
    with sk.Checkpointer(path / "run", threads=3) as ckpt:
        for step in (1, 2):
            state, loaded, restored = (assortment(10 * step + n) for n in range(3))
            sk.save(path / f"plain{step}", state, max_memory="4MiB")
            sk.load(path / f"plain{step}", loaded, max_memory="4MiB")
            ckpt.save(2 * step, restored)
            ckpt.save(2 * step + 1, state).wait()
            same(stored_bits(path / "run"), bits(state))
            ckpt.restore(restored)
            same(bits(loaded), bits(state))
            same(bits(restored), bits(state))
    tied = {key: state[key] for key in ("tied", "twin")}
    with sk.Checkpointer(path / "tied") as ckpt:
        assert ckpt.save(1, tied).nbytes < 2 * 70 * 30 * 4


@anywhere
@apart
def test_every_kind_of_tensor_comes_back(path, device):
    on(device, lambda *_: round_trips(path))


@pytest.mark.parametrize("fault", ["spoils_copies", "fails", "has_no_compiler"])
@apart
def test_first_copies_that_go_wrong_give_way_to_paddles_own(path, fault):
    def work(_, gpu):
        setattr(gpu, fault, 1)
        round_trips(path)

    on(NAME, work, falls_back=True)


@apart
def test_a_first_load_that_goes_wrong_gives_way_too(path):
    def work(_, gpu):
        state, loaded = assortment(1), assortment(2)
        sk.save(path, state)
        gpu.spoils_copies = 1
        sk.load(path, loaded)
        same(bits(loaded), bits(state))

    on(NAME, work, falls_back=True)


@apart
def test_copies_are_batched_and_pinned_and_follow_the_queued_work(path):
    def work(_, gpu):
        state = {str(n): paddle.to_tensor(np.full(256, n, "float32")) for n in range(800)}
        state["w"] = paddle.to_tensor(np.zeros(4 * MIB, "uint8"))
        paddle.set_device(f"{NAME}:1")
        state["other"] = paddle.to_tensor(np.arange(999))
        paddle.set_device(f"{NAME}:0")
        with sk.Checkpointer(path, timeout=2) as ckpt:
            ckpt.restore(state)
            ckpt.save(1, state).wait()
            ckpt.wait_for_snapshot()
            gpu.operations = gpu.bytes_down = gpu.bytes_down_unpinned = 0
            gpu.fill_later(state["w"], 1)
            ckpt.save(2, state).wait()
            assert gpu.operations < 20
            assert gpu.bytes_down > 4 * MIB and gpu.bytes_down_unpinned == 0
            assert gpu.bytes_allocated < 2 * 17 * MIB
            same(stored_bits(path), bits(state))

            gpu.is_stuck = 1
            with pytest.raises(sk.Error, match=r"standin:\d has not finished.*within 2 s"):
                ckpt.save(3, state, persist=False)
            gpu.is_stuck, gpu.fails = 0, 1
            with pytest.raises(sk.Error, match="CUDA_ERROR_STAND_IN"):
                ckpt.save(4, state, persist=False)
            gpu.fails = 0
            gpu.fill_later(state["w"], 2)
            assert ckpt.restore(state) == 2
        assert np.unique(state["w"].numpy()).tolist() == [1]
        assert gpu.bytes_pinned == 0

    on(NAME, work)


def trained(seed):
    model = net(seed, (300, 400, 200))
    model.up.weight.trainable = False
    return {"model": model, "optimizer": paddle.optimizer.AdamW(parameters=model.parameters())}


def step_once(state, step):
    paddle.seed(step)
    state["model"](paddle.randn([4, 300])).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].clear_grad(set_to_zero=False)
    return bits_of(*state.values())


@anywhere
@apart
def test_training_with_overlap_resumes_bit_equal(path, device):
    def work(_, gpu):
        state, after = trained(0), {}
        with sk.Checkpointer(path, overlap=True) as ckpt:
            for step in range(1, 5):
                after[step] = step_once(state, step)
                assert ckpt.save(step, state)._saved.overlaps == (step > 1)
        for step in range(1, 4):
            sk.load(path / f"step-{step:09}", resumed := trained(step))
            same(bits_of(*resumed.values()), after[step])
            same(step_once(resumed, step + 1), after[step + 1])
        assert not gpu or gpu.bytes_down

    on(device, work)


@apart
def test_with_overlap_the_call_returns_before_the_bytes_have_crossed(path):
    def work(_, gpu):
        model = paddle.nn.Linear(2000, 2000)
        with sk.Checkpointer(path, overlap=True) as ckpt:
            ckpt.save(1, {"model": model}).wait()
            gpu.is_bus_held, gpu.bytes_down = 1, 0
            handle = ckpt.save(2, {"model": model})
            assert gpu.bytes_down < MIB
            gpu.fill_later(model.weight, 0)  # Paddle counts no write.
            paddle.device.current_stream().synchronize()
            gpu.is_bus_held = 0
            with pytest.raises(sk.Error, match="'model/weight' was changed"):
                handle.wait()

    on(NAME, work)


@anywhere
@apart
def test_frozen_weights_stay_on_the_device_until_they_change(path, device):
    def work(_, gpu):
        model, generator = paddle.nn.Layer(), np.random.default_rng(0)
        shapes = {"large": ([3 * MIB + 3], "float32"), "joined": ([300, 301], "float16")}
        arrays = {name: generator.normal(size=s).astype(kind) for name, (s, kind) in shapes.items()}
        for name, array in arrays.items():
            weight = paddle.create_parameter(array.shape, array.dtype)
            weight.trainable = False
            model.add_parameter(name, weight).set_value(array)
        with sk.Checkpointer(path, keep=1) as ckpt:
            for step in range(8):
                name = list(arrays)[step % 2]
                if step > 3:
                    arrays[name].flat[(5, 60_000, -1, -1)[step - 4]] *= -1
                    getattr(model, name).set_value(arrays[name])
                before = gpu and gpu.bytes_down
                ckpt.save(step, {"model": model}).wait()
                assert step != 3 or not gpu or gpu.bytes_down - before < MIB / 8
                same(stored_bits(path), {f"model/{k}": a.tobytes() for k, a in arrays.items()})

    on(device, work)


@anywhere
@apart
def test_replicated_tensors_are_compared_on_the_device_and_shards_are_cut_anew(path, device):
    whole = np.arange(8 * MIB, dtype="float32").reshape(4096, -1)

    def work(rank, gpu):
        own = paddle.to_tensor(whole)
        with sk.Checkpointer(path / "run") as ckpt:
            ckpt.save(1, {"w": own})
            before = gpu and gpu.bytes_down
            assert ckpt.save(2, {"w": own}).nbytes < 17 * MIB
            assert not gpu or gpu.bytes_down - before < 17 * MIB
        sk.save(path / "mixed", {"w": own.cpu() if rank else own})  # The host's digest is the same.
        columns = paddle.to_tensor(np.zeros((4096, 1024), "float64"))
        sk.load(path / "run", {"w": sk.Shard(columns, whole.shape, (0, 1024 * rank))})
        assert np.array_equal(columns.numpy(), whole[:, 1024 * rank :][:, :1024])
        differ(rank, path / "other", whole)

    on(device, work, 2)


def differ(rank, path, array):
    array.flat[len(array.flat) // 2 + 1001] *= 1 - 2 * rank
    with pytest.raises(sk.Error, match="'w' differs between rank 0 and rank 1"):
        sk.save(path, {"w": paddle.to_tensor(array)})


@apart
def test_digests_that_go_wrong_do_not_hide_a_difference(path):
    def work(rank, gpu):
        gpu.spoils_sums = 1
        differ(rank, path, np.ones(MIB, "float32"))

    on(NAME, work, 2, falls_back=True)


@pytest.mark.parametrize("driver", [None, "/no/such/libcuda.so"])
@apart
def test_a_device_with_no_driver_goes_through_the_host(path, driver):
    def work(_, gpu):
        sk._frameworks.paddle.devices.DRIVERS[NAME] = driver
        saved, loaded = trained(0), trained(1)
        step_once(saved, 0)
        sk.save(path, saved)
        sk.load(path, loaded)
        same(bits_of(*loaded.values()), bits_of(*saved.values()))
        assert gpu.operations == 0

    on(NAME, work, falls_back=driver is not None)
