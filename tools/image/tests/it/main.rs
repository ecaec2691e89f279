//! The expected pixels under `fixtures/` come from transformers and torchvision, through `make_fixtures.py`.

mod decode;
mod fixtures;
mod refusals;
mod resize;
