import pytest

from pinprick.models.remote.free_text import FreeTextMatcher

NAMES = ["cat", "dog", "hot dog", "T-shirt/top", "n01440764 tench, Tinca tinca", "fox", "A", "7"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cat.", "cat"),
        (" **DOG**\n", "dog"),
        ("It\u2019s a cat!", "cat"),
        ('{"label": "dog"}', "dog"),
        ("The image shows two foxes.", "fox"),
        ("A hot dog", "hot dog"),
        ("hot_dog", "hot dog"),
        ("It is a t shirt.", "T-shirt/top"),
        ("A tench (Tinca tinca).", "n01440764 tench, Tinca tinca"),
        ("a.", "A"),
        ("The digit is 7.", "7"),
    ],
)
def test_reply_that_names_one_class_is_matched(text, expected):
    assert FreeTextMatcher(NAMES).find_classes(text) == {expected}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is a wolf.",
        "category",
        "A cat-like animal",
        "a cat and a dog",
        "a dog beside a hot dog",
        "cat or lynx",
        "Not a cat.",
        "This isn\u2019t a dog",
        "Is it a cat?",
        "Sorry, I can't say whether it is a dog.",
        "Error: the cat service is down",
        "Confidence 0.7",
        "dog " + "word " * 30,
    ],
)
def test_doubtful_reply_has_no_single_match(text):
    assert len(FreeTextMatcher(NAMES).find_classes(text)) != 1


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        (["yes", "no"], "No, it is not a cat.", {"no"}),
        (["yes", "no"], "No idea.", set()),
        (["yes", "no"], "Yes, and no.", set()),
        (["hot dog", "not hot dog"], "That is: not hot dog", {"not hot dog"}),
        (["hot dog", "not hot dog"], "That is not a hot dog", set()),
        (["C", "C++"], "C++", {"C++"}),
        (["crane, bird", "crane, machine"], "crane", {"crane, bird", "crane, machine"}),
    ],
)
def test_class_names_that_resemble_other_words(names, text, expected):
    assert FreeTextMatcher(names).find_classes(text) == expected
