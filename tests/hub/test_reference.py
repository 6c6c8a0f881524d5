import pytest

from localspec import ModelError
from localspec.hub.reference import choose, choose_head, parse


@pytest.mark.parametrize(
    ("tag", "stems", "chosen"),
    [
        ("", ["m-Q8_0", "m-UD-Q4_K_M"], "m-UD-Q4_K_M"),
        (":q4_k_m", ["m-Q8_0", "m-UD-Q4_K_M"], "m-UD-Q4_K_M"),
        (":Q4_K_M", ["m-UD-Q4_K_M", "longer-name-Q4_K_M"], "longer-name-Q4_K_M"),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M", "m-Q4_K_M"], "m-UD-Q4_K_M"),
        ("", ["dspark-m-Q4_K_M", "m-DFlash-Q4_K_M", "m-eagle3-Q4_0", "m-mtp-Q4_0", "m-Q8_0"], "m-Q8_0"),
        ("", ["m.imatrix", "m-imatrix-IQ3_XXS"], "m-imatrix-IQ3_XXS"),
        ("", ["m-MTP-Q4_K_M", "m-Q8_0"], "m-MTP-Q4_K_M"),
        (":Q8_0", ["m-DFlash-Q4_K_M", "m-DFlash-Q8_0"], "m-DFlash-Q8_0"),
        (":m-mtp-Q4_0", ["m-mtp-Q4_0", "m-Q8_0"], "m-mtp-Q4_0"),
    ],
)
def test_the_file_that_a_name_means(tag, stems, chosen):
    assert choose(parse(f"org/repo{tag}"), [f"{stem}.gguf" for stem in stems]) == [f"{chosen}.gguf"]


def test_a_head_is_known_anywhere_in_a_name_and_never_stands_in_for_the_model():
    paths = ["m-Q4_K_M.gguf", "m-DSpark-Q8_0.gguf"]
    assert choose_head(paths[0], paths) == paths[1]
    assert choose_head(paths[1], paths[1:]) is None
    with pytest.raises(ModelError, match=r"has no Q8_0. It has: Q4_K_M, m-DSpark-Q8_0"):
        choose(parse("org/repo:Q8_0"), paths)
