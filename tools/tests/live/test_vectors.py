"""`/v1/embeddings` and `/v1/rerank`. Their numbers are held to the goldens of sentence-transformers."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from encoders import CONTEXT, ENCODERS, LONG_TEXT, assert_close, cosines, golden
from live import MODEL, Server, chat, user, validated
from test_batch import Batch, outcome, request, served
from trip import GREETING, HELLO

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
EMBEDDER, RERANKER = "embeddinggemma", "bert-reranker"
EMBEDDED, RANKED = golden(EMBEDDER), golden(RERANKER)
TEXTS = EMBEDDED["texts"]
SEARCH = {"query": RANKED["query"], "documents": RANKED["documents"]}
# The CPU rounds activations to bf16, and the goldens are of f32.
LIMIT = 0.03
FRANCE = "What is the capital of France?"
PASSAGES = ["Bananas are rich in potassium.", "Paris is the capital and largest city of France.", "Berlin is the capital of Germany."]


@pytest.fixture(scope="module")
def embedder(hipc):
    with Server(hipc, ENCODERS / EMBEDDER, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(hipc):
    with Server(hipc, ENCODERS / RERANKER, "--threads", 1) as server:
        yield server


def embed(server, texts, model=MODEL, **fields):
    """Unless it is told otherwise, the client asks for base64 and decodes it."""
    reply = validated(server.client.embeddings.create(model=model, input=texts, extra_body=fields))
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def scores_of(reply):
    """In the order of the documents."""
    return [result["relevance_score"] for result in sorted(reply["results"], key=lambda result: result["index"])]


def refusal(server, path, **body):
    status, _, reply = server.request("POST", path, body)
    assert status == 400, reply
    return json.loads(reply)["error"]


# Embeddings


def test_embeddings_are_those_of_sentence_transformers(embedder):
    reply = validated(embedder.client.embeddings.create(model=MODEL, input=TEXTS, encoding_format="float"))
    assert_close([item.embedding for item in reply.data], EMBEDDED["embeddings"], LIMIT)
    tokens = sum(map(len, EMBEDDED["tokens"]))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MODEL, tokens, tokens)


def test_floats_and_base64_have_the_same_bits(embedder):
    floats, packed = (embedder.client.embeddings.create(model=MODEL, input=TEXTS, encoding_format=form) for form in ("float", "base64"))
    files = [base64.b64decode(item.embedding) for item in packed.data]
    assert files == [np.array(item.embedding, "<f4").tobytes() for item in floats.data]
    assert b"".join(files) == embed(embedder, TEXTS).tobytes()


def test_one_text_or_its_token_ids_give_what_a_list_does(embedder):
    whole = embed(embedder, TEXTS)
    assert np.array_equal(embed(embedder, TEXTS[1]), whole[1:2])
    assert np.array_equal(embed(embedder, EMBEDDED["tokens"][1]), whole[1:2])
    assert np.array_equal(embed(embedder, EMBEDDED["tokens"]), whole)


def test_dimensions_keeps_the_first_elements_and_the_norm(embedder):
    reply = embedder.client.embeddings.create(model=MODEL, input=TEXTS, dimensions=8)
    first = embed(embedder, TEXTS)[:, :8]
    assert_close([item.embedding for item in reply.data], first / np.linalg.norm(first, axis=-1, keepdims=True), 1e-5)


@pytest.mark.parametrize("name", ["query", "document"])
def test_prompt_name_chooses_a_prompt_of_the_checkpoint(embedder, name):
    assert_close(embed(embedder, TEXTS, prompt_name=name), EMBEDDED["prompted"][name], LIMIT)


def test_a_text_that_is_too_long_is_refused_unless_it_may_be_cut(embedder):
    tokens = embedder.post("/tokenize", prompt=LONG_TEXT)["tokens"]
    for long in (LONG_TEXT, tokens):
        with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as error:
            embed(embedder, [long[:5], long])
        assert (error.value.code, error.value.param) == ("context_length_exceeded", "input[1]")
    # A text keeps the special token at its end, and ids are cut as they are.
    assert np.array_equal(embed(embedder, LONG_TEXT, truncate=True), embed(embedder, tokens[: CONTEXT - 1] + tokens[-1:]))
    assert np.array_equal(embed(embedder, tokens, truncate=True), embed(embedder, tokens[:CONTEXT]))


def test_requests_at_once_get_the_bits_that_each_gets_alone(embedder):
    alone = np.concatenate([embed(embedder, text) for text in TEXTS])
    # The longest of these takes several batches.
    choices = [[(first + at) % len(TEXTS) for at in range(count)] for first in range(4) for count in (1, 2, 7, 300)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda chosen: embed(embedder, [TEXTS[at] for at in chosen]), choices))
    for chosen, found in zip(choices, together, strict=True):
        assert np.array_equal(found, alone[chosen])


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input"),
        (EMBEDDINGS, {"input": ["a", [1]]}, "input[1]"),
        (EMBEDDINGS, {"input": [[1], []]}, "input[1]"),
        (EMBEDDINGS, {"input": [1, 100_000]}, "input[0]"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "dimensions": 33}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "poem"}, "prompt_name"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": LONG_TEXT, "documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": []}, "documents"),
        (RERANK, {"query": "a", "documents": ["a", {"title": "b"}]}, "documents[1]"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
    ],
)
def test_a_bad_request_names_its_field(embedder, path, body, param):
    assert refusal(embedder, path, **body)["param"] == param


# Reranking


def test_scores_are_those_of_sentence_transformers_with_the_best_first(reranker):
    reply = reranker.post(RERANK, model=MODEL, **SEARCH)
    assert_close(scores_of(reply), RANKED["scores"], LIMIT)
    expected = [(at, {"text": SEARCH["documents"][at]}) for at in np.argsort(RANKED["scores"])[::-1]]
    assert [(result["index"], result["document"]) for result in reply["results"]] == expected
    assert (reply["model"], reply["usage"]["total_tokens"]) == (MODEL, sum(map(len, RANKED["tokens"])))


def test_top_n_and_return_documents_only_leave_things_out(reranker):
    whole = reranker.post(RERANK, **SEARCH)["results"]
    assert reranker.post(RERANK, top_n=2, return_documents=True, **SEARCH)["results"] == whole[:2]
    assert reranker.post(RERANK, top_n=99, **SEARCH)["results"] == whole
    bare = [{"index": result["index"], "relevance_score": result["relevance_score"]} for result in whole]
    assert reranker.post(RERANK, return_documents=False, **SEARCH)["results"] == bare


def test_a_document_may_be_an_object_and_equal_ones_keep_their_order(reranker):
    reply = reranker.post(RERANK, query="When?", documents=["Tide", {"text": "Tide"}, "Tide"])
    assert [result["index"] for result in reply["results"]] == [0, 1, 2]
    assert len(set(scores_of(reply))) == 1


def test_a_pair_that_is_too_long_is_refused_unless_it_may_be_cut(reranker):
    error = refusal(reranker, RERANK, query="When?", documents=["Tide", LONG_TEXT])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[1]") and "truncate" in error["message"]
    reply = reranker.post(RERANK, query="When?", documents=[LONG_TEXT], truncate=True)
    assert reply["usage"]["total_tokens"] == reranker.client.models.retrieve(MODEL).max_model_len
    assert reply["results"][0]["document"] == {"text": LONG_TEXT}


def test_an_embedder_ranks_by_cosine_with_the_prompt_of_each_side(embedder):
    expected = cosines(EMBEDDED["prompted"]["query"][1], EMBEDDED["prompted"]["document"])
    assert scores_of(embedder.post(RERANK, query=TEXTS[1], documents=TEXTS)) == pytest.approx(expected, abs=LIMIT / 3)


# Kinds of models


def test_the_wrong_kind_of_model_names_the_right_route(embedder, reranker, trip_server):
    asks = {
        "/v1/chat/completions": {"messages": user("Hi")},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": user("Hi"), "max_tokens": 1},
    }
    for path, body in asks.items():
        for server in (embedder, reranker):
            assert RERANK in refusal(server, path, **body)["message"]
    for server, path, body, route in [
        (reranker, EMBEDDINGS, {"input": "Hi"}, RERANK),
        (trip_server, EMBEDDINGS, {"input": "Hi"}, "/v1/chat/completions"),
        (trip_server, RERANK, SEARCH, "/v1/chat/completions"),
    ]:
        error = refusal(server, path, **body)
        assert (error["code"], error["param"]) == ("unsupported_model", "model") and route in error["message"]


def test_encoders_are_further_models_beside_a_decoder(serve, trip_weights, embedder, reranker):
    others = ["--model", f"embedder={ENCODERS / EMBEDDER}", "--model", f"reranker={ENCODERS / RERANKER}"]
    server = serve(trip_weights, "--threads", 1, "--max-loaded", 2, *others)

    def capabilities():
        return [model.capabilities for model in server.client.models.list()]

    assert capabilities() == [["completion"], None, None]
    assert np.array_equal(embed(server, TEXTS, model="embedder"), embed(embedder, TEXTS))
    assert capabilities() == [["completion"], ["embedding", "rerank"], None]
    assert chat(server.client, messages=user(HELLO))["content"] == GREETING
    assert server.post(RERANK, model="reranker", **SEARCH)["results"] == reranker.post(RERANK, **SEARCH)["results"]
    assert capabilities() == [["completion"], None, ["rerank"]]


def test_a_batch_answers_as_the_server_does(hipc, embedder, tmp_path):
    lines = [
        request("floats", EMBEDDINGS, input=TEXTS),
        request("packed", EMBEDDINGS, input=TEXTS[0], encoding_format="base64", dimensions=4),
        request("ranked", RERANK, top_n=3, **SEARCH),
        request("long", EMBEDDINGS, input=LONG_TEXT),
    ]
    batch = Batch(hipc, ENCODERS / EMBEDDER, tmp_path)
    batch.write(lines)
    batch.run()
    outcomes = {name: outcome(result) for name, result in batch.results().items()}
    assert outcomes == {line["custom_id"]: served(embedder, line) for line in lines}
    assert [outcomes[line["custom_id"]][0] for line in lines] == [200, 200, 200, 400]


# Published weights


def test_minilm_puts_a_question_nearest_to_its_answer(serve):
    server = serve("sentence-transformers/all-MiniLM-L6-v2")
    vectors = embed(server, [FRANCE, *PASSAGES])
    assert vectors.shape == (4, 384) and np.linalg.norm(vectors, axis=-1) == pytest.approx(1, abs=1e-2)
    bananas, paris, berlin = cosines(vectors[0], vectors[1:])
    assert bananas < 0.2 < berlin < 0.6 < paris


def test_ms_marco_ranks_the_answer_first(serve):
    reply = serve("cross-encoder/ms-marco-MiniLM-L6-v2").post(RERANK, query=FRANCE, documents=PASSAGES)
    bananas, paris, berlin = scores_of(reply)
    assert bananas < berlin < 0 and paris > 5
