"""Prints transformers' log-likelihood, in f32, of each pair of a context and its continuation in the JSON on stdin."""

import json
import sys

import torch
import transformers


def log_likelihood(model, tokenizer, context, continuation):
    start = len(tokenizer.encode(context))
    ids = torch.tensor(tokenizer.encode(context + continuation))
    logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, ids[start:, None]).sum().item()


@torch.inference_mode()
def main(weights):
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    print(json.dumps([log_likelihood(model, tokenizer, *pair) for pair in json.load(sys.stdin)]))


if __name__ == "__main__":
    main(sys.argv[1])
