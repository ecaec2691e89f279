"""lm-evaluation-harness scores a multiple-choice task through the server. The questions are model-written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from live import MODEL, Server

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = Path(__file__).with_name("questions.jsonl")
TASK = {
    "task": "questions",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(QUESTIONS)}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}


@pytest.fixture(scope="module")
def reference(pytestconfig):
    """One row for each question, and one column for each of its choices."""
    questions = [json.loads(line) for line in QUESTIONS.read_text().splitlines()]
    pairs = [(f"Question: {item['question']}\nAnswer:", f" {choice}") for item in questions for choice in item["choices"]]
    command = [pytestconfig.getoption("--torch-python"), Path(__file__).with_name("score.py"), WEIGHTS]
    scored = subprocess.run(command, input=json.dumps(pairs), stdout=subprocess.PIPE, text=True, check=True)
    return np.reshape(json.loads(scored.stdout), (len(questions), -1))


# `reference` computes in f32 throughout, so it tells a fault of the API from the rounding of the CPU's kernels.
@pytest.mark.parametrize(("device", "batch_size"), [("cpu", 1), ("reference", 8)])
def test_log_likelihoods_are_those_of_transformers(hipc, reference, tmp_path, device, batch_size):
    # JSON is YAML too.
    (tmp_path / "questions.yaml").write_text(json.dumps(TASK))
    with Server(hipc, WEIGHTS, "--device", device, "--context", 64) as server:
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", str(batch_size)]
        command += ["--model_args", f"model={MODEL},tokenizer={WEIGHTS},base_url={server.url}/v1/completions"]
        command += ["--tasks", "questions", "--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "out"]
        subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")})

    [log] = tmp_path.glob("out/*/samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    scores = np.array([[float(score) for score, _ in sample["filtered_resps"]] for sample in samples])
    assert scores.shape == reference.shape
    worst = np.abs(scores / reference - 1).max()
    accuracy = np.mean([sample["acc"] for sample in samples])
    print(f"{device}: {scores.size} log-likelihoods, worst relative difference {worst:.3%}, accuracy {accuracy:.0%}")
    assert list(scores.argmax(1)) == list(reference.argmax(1))
    assert worst < 0.01
