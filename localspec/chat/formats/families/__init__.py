"""A file for each family whose format cannot be learnt from its template alone."""

from localspec.chat.formats.families import (
    apriel,
    deepseek_r1,
    firefunction,
    functionary,
    gemma,
    granite,
    harmony,
    hunyuan,
    k2_horizon,
    kimi_k2,
    kimi_k3,
    lfm,
    llama,
    mistral,
    muse,
    smollm3,
    translate_gemma,
)
from localspec.chat.formats.families.family import Family

# The first that fits is taken.
_FAMILIES = (
    apriel.FAMILY,
    deepseek_r1.FAMILY,
    firefunction.FAMILY,
    functionary.FAMILY,
    gemma.FAMILY,
    granite.FAMILY,
    harmony.FAMILY,
    hunyuan.FAMILY,
    k2_horizon.FAMILY,
    kimi_k2.FAMILY,
    kimi_k3.FAMILY,
    lfm.FAMILY,
    llama.FAMILY,
    mistral.FAMILY,
    muse.FAMILY,
    smollm3.FAMILY,
    translate_gemma.FAMILY,
)


def family_of(template: str) -> Family:
    return next((each for each in _FAMILIES if all(sign in template for sign in each.signs)), Family(name=""))
