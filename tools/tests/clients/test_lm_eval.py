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


def evaluate(server, folder, batch_size):
    """The harness's log-likelihoods, in the shape of the reference."""
    # JSON is YAML too.
    (folder / "questions.yaml").write_text(json.dumps(TASK))
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", str(batch_size)]
    command += ["--model_args", f"model={MODEL},tokenizer={WEIGHTS},base_url={server.url}/v1/completions"]
    command += ["--tasks", "questions", "--include_path", folder, "--log_samples", "--output_path", folder / "out"]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")})
    [log] = folder.glob("out/*/samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return np.array([[float(score) for score, _ in sample["filtered_resps"]] for sample in samples])


def compare(scores, reference):
    """The worst relative difference, and that of the totals. Both sides must choose the same answers."""
    assert scores.shape == reference.shape
    worst = np.abs(scores / reference - 1).max()
    total = abs(scores.sum() / reference.sum() - 1)
    print(f"{scores.size} log-likelihoods: the worst differs by {worst:.3%}, and their total by {total:.4%}")
    assert list(scores.argmax(1)) == list(reference.argmax(1))
    return worst, total


def test_in_f32_every_log_likelihood_is_that_of_transformers(hipc, reference, tmp_path):
    with Server(hipc, WEIGHTS, "--quantize", "f32") as server:
        worst, _ = compare(evaluate(server, tmp_path, batch_size=8), reference)
    assert worst < 0.01


def test_by_default_the_total_and_the_answers_are_those_of_transformers(hipc, reference, tmp_path):
    """Beside BF16 weights, activations are rounded to bf16, which moves a single log-likelihood by more than 1%."""
    with Server(hipc, WEIGHTS) as server:
        _, total = compare(evaluate(server, tmp_path, batch_size=1), reference)
    assert total < 0.01
