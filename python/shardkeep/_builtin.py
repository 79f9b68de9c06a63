"""The frameworks that come with an adapter. It has only their names, and so imports none."""

from shardkeep.adapters import Launcher, register_framework

register_framework(
    "torch",
    "shardkeep._frameworks.torch:Torch",
    trigger="torch",
    title="PyTorch",
    launcher=Launcher("RANK", "WORLD_SIZE", "torch.distributed", "init_process_group"),
)
register_framework(
    "paddle",
    "shardkeep._frameworks.paddle:Paddle",
    trigger="paddle",
    title="Paddle",
    launcher=Launcher(
        "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "paddle.distributed", "init_parallel_env"
    ),
)
register_framework(
    "deepspeed",
    "shardkeep._frameworks.deepspeed:DeepSpeed",
    trigger="deepspeed.runtime.engine",
    title="DeepSpeed",
)
register_framework(
    "megatron",
    "shardkeep._frameworks.megatron:Megatron",
    trigger="megatron.core",
    title="Megatron-Core",
)
register_framework(
    "accelerate",
    "shardkeep._trainers.accelerate.adapter:Accelerate",
    trigger="accelerate.accelerator",
    title="Accelerate",
)
register_framework(
    "omegaconf", "shardkeep._frameworks.omegaconf:Configs", trigger="omegaconf", title="OmegaConf"
)
