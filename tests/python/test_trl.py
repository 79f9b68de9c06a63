"""Checkpointing before TRL's real SFTTrainer."""

import pytest
import tokenizers
import transformers
from resuming import by_step, check_handed_over, check_resumed, launch

from shardkeep.transformers import Checkpointing

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def tokenizer_of():
    words = {word: n for n, word in enumerate(["<end>", *map(str, range(99))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


@pytest.fixture(scope="module")
def train():
    import datasets
    import trl
    import with_deepspeed  # noqa: F401  Takes seconds, which each rank would spend.
    import with_transformers as real

    class Watched(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            self.watch.batch()
            loss = super().compute_loss(model, inputs, *arguments, **options)
            self.watch.note(
                self.state.global_step, inputs["input_ids"][:, 0].sub(1).tolist(), loss.item()
            )
            return loss

    class Ours(Checkpointing, Watched):
        pass

    def work(watch, path, seed, ours=True, zero=None, lora=False, size=2, dropout=0.2):
        options = {
            "per_device_train_batch_size": size,
            "num_train_epochs": 2,
            "learning_rate": 0.01,
        }
        options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
        options |= {"deepspeed": zero and real.zero_config(zero, False), "save_steps": 4}
        data = datasets.Dataset.from_dict({"text": [f"{n} {n % 2} 7" for n in range(24)]})
        adapter = real.peft.LoraConfig(
            target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
        )
        model = real.model_of(0 if lora else seed, dropout)
        transformers.set_seed(seed)
        trainer = (Ours if ours else Watched)(
            model,
            trl.SFTConfig(str(path), **options),
            train_dataset=data,
            processing_class=tokenizer_of(),
            peft_config=adapter if lora else None,
            **({"snapshot_steps": 1} if ours else {}),
        )
        trainer.watch = watch
        trainer.add_callback(real.NotingState(trainer))
        trainer.train()
        return real.state_of(trainer.model_wrapped, trainer.optimizer)

    return work


@pytest.mark.parametrize(
    "options", [{}, {"zero": 2}, {"zero": 3}, {"zero": 3, "lora": True}], ids=str
)
def test_a_run_that_is_killed_in_each_epoch_ends_bit_equal_to_trls_own(train, tmp_path, options):
    from with_transformers import check_final

    unbroken = launch(2, train, tmp_path / "own", 1, ours=False, **options)
    for seed, batch in enumerate(fatal := (4, 6), 1):
        launch(2, train, tmp_path / "run", seed, fatal=batch, **options)
    check_resumed(launch(2, train, tmp_path / "run", 9, **options), unbroken, fatal)
    check_final(tmp_path / "run/final", unbroken[0].tensors, options.get("lora"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final").encode("7") == [8]


def test_on_other_ranks_the_state_is_equal_and_each_sample_is_seen_once(train, path):
    jobs = [
        launch(ranks, train, path, 1, zero=zero, size=6 // ranks, dropout=0, fatal=fatal)
        for ranks, zero, fatal in ((2, None, 3), (3, 2, 4), (2, 3, 2), (3, None, None))
    ]
    check_handed_over(jobs)
    seen = [sample for step in by_step(*jobs)[0] for sample in step]
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
