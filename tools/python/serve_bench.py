"""Measures the total tokens a second that a running `hipc serve` gives to one client, and to several at once.

Every request has a prompt of its own, so no prefix is reused, and runs to its token limit. Prefill counts in the time.
It needs only Python's standard library.
"""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def complete(args: argparse.Namespace) -> int:
    """Sends one request, and returns how many tokens its reply has."""
    prompt = [random.randrange(32, 256) for _ in range(args.prompt)]
    body = {"prompt": prompt, "max_tokens": args.generate, "temperature": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {args.api_key}"}
    request = urllib.request.Request(f"{args.url.rstrip('/')}/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return int(json.load(response)["usage"]["completion_tokens"])


def rate(args: argparse.Namespace, clients: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        tokens = sum(pool.map(complete, [args] * clients))
        return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="the server's API")
    parser.add_argument("--api-key", default="none", help="the server's key, if it has one")
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 8], help="the first is the baseline")
    parser.add_argument("--prompt", type=positive, default=16, help="tokens in each prompt")
    parser.add_argument("--generate", type=positive, default=128, help="tokens in each reply")
    parser.add_argument("--rounds", type=positive, default=3, help="measurements of each count, after one to warm up")
    args = parser.parse_args()
    try:
        rounds = [[rate(args, clients) for clients in args.clients] for _ in range(args.rounds + 1)][1:]
    except urllib.error.HTTPError as error:
        sys.exit(f"{args.url}: {error}: {error.read().decode(errors='replace')}")
    except (OSError, ValueError) as error:
        sys.exit(f"{args.url}: {error}")
    baseline = statistics.median(rates[0] for rates in rounds)
    print("clients  tokens/s  lowest  highest  ratio")
    for clients, rates in zip(args.clients, zip(*rounds)):
        median = statistics.median(rates)
        print(f"{clients:7}  {median:8.1f}  {min(rates):6.1f}  {max(rates):7.1f}  {median / baseline:5.2f}")


if __name__ == "__main__":
    main()
