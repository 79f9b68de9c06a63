"""Answers the program's question, which comes as JSON on the standard input."""

import json
import os
import sys

import torch

from .findings import Finding, Severity
from .gpu import check_gpu
from .network import check_network


def main() -> None:
    question = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too.
    if question["check"] == "network":
        path = os.fsdecode(bytes(question["path"]))
        findings = list(check_network(question["rank"], question["size"], path))
    elif torch.cuda.is_available():
        torch.cuda.set_device(number := question["local_rank"] % torch.cuda.device_count())
        device, name = torch.device("cuda", number), torch.cuda.get_device_name(number)
        findings = list(check_gpu(device, name, question["shared_memory"]))
    else:
        findings = [Finding("GPU", Severity.SKIPPED, f"PyTorch {torch.__version__} sees none")]
    json.dump(findings, answer)
    answer.flush()
    os._exit(0)  # A group that has lost a rank can hang as it is destroyed.
