"""What the real Lightning, Trainer and PEFT write."""

import pytest
import torch
import transformers
from foreign import contents, fresh, groups_of, snapshot
from helpers import bits, cli, differing
from test_hf import TOKENS, small_model, weights

import shardkeep as sk

pytestmark = pytest.mark.heavy


def test_lightning(tmp_path):
    import lightning
    from foreign import Net

    class Task(Net, lightning.LightningModule):
        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(groups_of(self))
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    task = Task()
    trainer = lightning.Trainer(
        max_epochs=2, logger=False, default_root_dir=tmp_path, accelerator="cpu"
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.arange(37), batch_size=10))
    old = {
        "model": task,
        "optimizer": trainer.optimizers[0],
        "scheduler": trainer.lr_scheduler_configs[0].scheduler,
    }
    new = fresh()
    assert sk.load(tmp_path / "checkpoints", new).step == 8
    assert not differing(snapshot(new), snapshot(old))


def test_a_trainers_folder_as_it_is(tmp_path):
    model = small_model()
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=10,
        save_steps=5,
        use_cpu=True,
        report_to=[],
        optim="adamw_torch",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS]
    )
    trainer.train()
    new = transformers.Trainer(small_model(), arguments)
    new.create_optimizer_and_scheduler(10)
    state = {"model": new.model, "optimizer": new.optimizer, "scheduler": new.lr_scheduler}
    assert sk.load(tmp_path / "run", state).step == 10
    old = {"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    assert not differing(snapshot(state), snapshot(old))
    cli("verify", tmp_path / "run/checkpoint-5")
    cli("convert", tmp_path / "run", tmp_path / "out", "--to", "hf")
    assert weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == weights(
        model
    )


@pytest.mark.smoke("peft")
@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_stays_one(tmp_path, safe):
    import peft

    small_model().save_pretrained(tmp_path / "base")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    config = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model = peft.get_peft_model(base(), config).eval()
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    expected = {f"model/{k}": bits(v) for k, v in peft.get_peft_model_state_dict(model).items()}
    assert contents(tmp_path / "adapter") == expected
    cli("convert", tmp_path / "adapter", tmp_path / "out", "--to", "hf")
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
