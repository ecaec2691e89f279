"""A compiler and executor for language models.

    import hipc

    model = hipc.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.chat("What is the capital of France?"))
"""

from ._encoder import Encoder, load_encoder
from ._model import Generation, Model, Stream, load
from ._native import Error
from ._native import version as __version__

__all__ = ["Encoder", "Error", "Generation", "Model", "Stream", "__version__", "load", "load_encoder"]
