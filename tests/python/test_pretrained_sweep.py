"""Every causal language model of transformers, and its main other models, goes in and out."""

import pytest
from small_models import check_round_trip, python_with_timm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VISION = """
    BeitModel ConvNextModel Dinov2Model ResNetForImageClassification SamModel
    SegformerForSemanticSegmentation SwinModel VideoMAEModel ViTForImageClassification ViTMAEModel
"""
AUDIO = """
    ASTModel ClapModel EncodecModel HubertModel MimiModel SpeechT5ForSpeechToText Wav2Vec2ForCTC
    WavLMModel WhisperForConditionalGeneration
"""
MULTIMODAL = """
    Blip2ForConditionalGeneration CLIPModel Glm4vForConditionalGeneration
    Idefics3ForConditionalGeneration InternVLForConditionalGeneration
    Kimi_K25ForConditionalGeneration Llama4ForConditionalGeneration LlavaForConditionalGeneration
    LlavaNextForConditionalGeneration Mistral3ForConditionalGeneration
    MllamaForConditionalGeneration PaliGemmaForConditionalGeneration
    Qwen2AudioForConditionalGeneration Qwen2VLForConditionalGeneration
    Qwen2_5_VLForConditionalGeneration Qwen3VLForConditionalGeneration
    Qwen3VLMoeForConditionalGeneration SiglipModel VoxtralForConditionalGeneration
"""
TEXT = "BartForConditionalGeneration BertForMaskedLM ModernBertModel T5ForConditionalGeneration"
WITH_TIMM = {"Gemma3nForConditionalGeneration"}
NAMES = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *(VISION + AUDIO + MULTIMODAL + TEXT).split()}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(NAMES))
def test_it_loads_from_its_folder_and_exports_as_it_saves(name, tmp_path):
    if name in WITH_TIMM:
        code = "import pathlib, sys, small_models\n"
        code += "small_models.check_round_trip(sys.argv[1], pathlib.Path(sys.argv[2]))"
        python_with_timm(code, name, tmp_path)
    else:
        check_round_trip(name, tmp_path)
