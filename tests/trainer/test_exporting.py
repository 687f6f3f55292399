import pytest

from peer.config.loading import load_spec
from peer.data.tokenizer import Tokenizer
from peer.report.card import History
from peer.trainer.founding import complete
from peer.trainer.trained import Trained
from peer.training.model import build_model


@pytest.mark.parametrize(("model_type", "warns"), [("llama", False), ("qwen2", True)])
def test_an_export_says_so_if_auto_tokenizer_would_give_other_ids(tmp_path, model_type, warns):
    sets = [f"model.config.model_type={model_type}", "model.config.num_key_value_heads=2"]
    spec, _ = complete(load_spec(None, sets), own_data=False)
    said = []
    Trained(
        spec, build_model(spec.model.config, 0), Tokenizer(None), History(0, "", 0, {}, {}, {}, False)
    ).export(tmp_path, said.append)
    assert any("other ids" in line for line in said) == warns
