from tests.model.conftest import base, device, make_model, resolve, tokenizer  # noqa: F401
