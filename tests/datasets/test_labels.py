from datetime import date, datetime

import numpy as np
import pytest

import hybrid
from hybrid.datasets.labels import LabelledImage, read_labels
from hybrid.datasets.starter_rules import generate_starter_rules
from hybrid.perception.encoders.backbone import ImageFeatures
from hybrid.training.cross_validation import assign_folds
from hybrid.training.sample_groups import find_sample_groups

RULES = hybrid.parse_rules("classes mammal { pinniped { sea_lion, seal, ... }, cat }\ntrait spots")


def read_table_text(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    return read_labels(tmp_path / "labels.csv", RULES)


def read_directory_labels(tmp_path, *paths):
    for path in paths:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    return [image.label for image in read_labels(tmp_path, RULES)]


def test_directory_names_match_classes_in_any_spelling(tmp_path):
    paths = "CAT/2024/a.jpg", "Sea-Lion/b.jpg", "pinniped/c.jpg", "pinniped/seal/d.jpg", "sea lion/e.jpg"
    assert read_directory_labels(tmp_path, *paths) == ["cat", "sea_lion", "pinniped", "seal", "sea_lion"]


def test_unknown_directory_name_error_suggests_class(tmp_path):
    with pytest.raises(hybrid.HybridError, match=r"'seel' is no class.*did you mean seal"):
        read_directory_labels(tmp_path, "seel/a.jpg")


def test_spreadsheet_export_is_read(tmp_path):
    text = "\ufeffSurvey 2024;;\n\nFile;Label;Spots\nday1\\a.jpg;Some pinniped;\n;;\nb.jpg;;TRUE\nc.jpg;;\n"
    assert read_table_text(tmp_path, text) == [
        LabelledImage(str(tmp_path / "day1" / "a.jpg"), "pinniped"),
        LabelledImage(str(tmp_path / "b.jpg"), None, {"spots": "TRUE"}),
    ]


def test_date_formats_parse_to_same_day(tmp_path):
    spellings = ["2015-11-03", "2015:11:03 23:10:00", "03/11/2015", "3 Nov 2015", "42311,5", "30/11/2015"]
    images = read_table_text(
        tmp_path,
        "file;label;date\n" + "".join(f"{index}.jpg;cat;{text}\n" for index, text in enumerate(spellings)),
    )
    assert [image.day for image in images] == [date(2015, 11, 3)] * 5 + [date(2015, 11, 30)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,dgo,,", "labels.csv:2: 'dgo' is no class"),
        ("a.jpg,cat,soon,", "labels.csv:2: 'soon' is not a date"),
        ("a.jpg,cat,,many", "labels.csv:2: spots is 'many'"),
        ("a.jpg,cat,,\na.jpg,seal,,", "labels.csv:3: a.jpg is seal here, but cat on line 2"),
    ],
)
def test_invalid_row_error_names_line(tmp_path, rows, message):
    with pytest.raises(hybrid.HybridError, match=message):
        read_table_text(tmp_path, f"file,label,date,spots\n{rows}\n")


def test_later_table_overrides_label_and_keeps_day(tmp_path):
    read_table_text(tmp_path, "file,label,date\na.jpg,cat,2020-01-05\n")
    (tmp_path / "fixed.csv").write_text("file,label\na.jpg,seal\n")
    [image] = read_labels([tmp_path / "labels.csv", tmp_path / "fixed.csv"], RULES)
    assert (image.label, image.day) == ("seal", date(2020, 1, 5))


def test_later_table_keeps_earlier_trait_labels_and_class_label(tmp_path):
    read_table_text(tmp_path, "file,label,spots\na.jpg,cat,yes\nb.jpg,cat,yes\n")
    (tmp_path / "later.csv").write_text("file,label,spots\na.jpg,seal,\nb.jpg,,no\n")
    images = read_labels([tmp_path / "labels.csv", tmp_path / "later.csv"], RULES)
    assert [(image.label, image.traits) for image in images] == [
        ("seal", {"spots": "yes"}),
        ("cat", {"spots": "no"}),
    ]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("timestamp", "2020-01-05T21:03:44Z"),
        ("timestamp", "1578258224"),
        ("timestamp", "1578258224000"),
        ("DateTime", "2020-01-05 21:03:44"),
        ("DateTimeOriginal", "2020:01:05 21:03:44"),
    ],
)
def test_date_column_aliases_are_read_beside_a_group(tmp_path, column, cell):
    [image] = read_table_text(tmp_path, f"file,label,{column},group\na.jpg,cat,{cell},burst1\n")
    assert (image.day, image.sample_group) == (date(2020, 1, 5), "burst1")


def compute_sample_groups(features, digests=None, capture_times=None, groups=None, independent=False):
    count = len(features)
    images = [
        LabelledImage(str(index), "cat", sample_group=group)
        for index, group in enumerate(groups or [None] * count)
    ]
    rows = zip(features, digests or map(str, range(count)), capture_times or [None] * count, strict=True)
    return find_sample_groups(
        images,
        [ImageFeatures("", row, capture_time=time, pixel_digest=digest) for row, digest, time in rows],
        independent,
    )


def test_sample_groups_use_column_exif_day_and_pixel_digest():
    times = [None, None, datetime(2020, 1, 1, 6), datetime(2020, 1, 1, 22), None, None, None]
    sample_groups = compute_sample_groups(np.eye(7), list("abcdeef"), times, ["x", "x", *[None] * 5])
    assert (sample_groups.ids.tolist(), sample_groups.dependence_warning) == ([0, 0, 1, 1, 2, 2, 3], None)


def test_undated_bursts_are_grouped_with_dependence_warning():
    features = np.eye(6).repeat(4, axis=0) + np.random.default_rng(0).normal(0, 0.02, (24, 6))
    sample_groups = compute_sample_groups(features)
    assert sample_groups.ids.tolist() == np.arange(6).repeat(4).tolist()
    assert "bursts" in sample_groups.dependence_warning


def test_single_day_is_split_with_dependence_warning():
    sample_groups = compute_sample_groups(np.eye(6), capture_times=[datetime(2020, 1, 1)] * 6)
    assert len(set(sample_groups.ids)) == 6
    assert "one day" in sample_groups.dependence_warning


def test_regions_of_one_image_share_a_group_in_the_finest_partition():
    images = [LabelledImage(str(index // 2), "cat") for index in range(6)]
    features = [ImageFeatures("", np.eye(2)[index % 2], pixel_digest=str(index)) for index in range(6)]
    assert find_sample_groups(images, features).ids.tolist() == [0, 0, 1, 1, 2, 2]


def test_burst_ids_do_not_split_a_day():
    times = [datetime(2020, 1, day) for day in (1, 1, 1, 2, 3, 4)]
    sample_groups = compute_sample_groups(
        np.eye(6), capture_times=times, groups=["a", "b", "c", "c", "d", "e"]
    )
    assert sample_groups.ids.tolist() == [0, 0, 0, 0, 1, 2]


def test_sites_that_share_days_stay_separate_groups():
    times = [datetime(2020, 1, day) for day in (1, 2, 3) * 2]
    assert compute_sample_groups(np.eye(6), capture_times=times, groups=list("aaabbb")).ids.tolist() == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]


def test_independent_flag_overrides_exif_days():
    sample_groups = compute_sample_groups(
        np.eye(6), capture_times=[datetime(2020, 1, 1)] * 6, independent=True
    )
    assert (len(set(sample_groups.ids)), sample_groups.dependence_warning) == (6, None)


def test_folds_keep_groups_whole_and_stratify_classes():
    groups, labels = np.arange(60) // 3, np.arange(60) // 15
    folds = assign_folds(groups, labels, 5)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(len(set(folds[labels == label])) == 5 for label in labels)


def test_identical_features_are_split_with_dependence_warning():
    sample_groups = compute_sample_groups(np.ones((6, 8)))
    assert len(set(sample_groups.ids)) == 6
    assert "inflates" in sample_groups.dependence_warning


def test_na_is_read_as_empty_cell(tmp_path):
    text = 'file,label,date,spots\n"a.jpg","cat",NA,NA\n"b.jpg",NA,"2024-01-02",NA\n"c.jpg","seal",NA,NA\n'
    assert read_table_text(tmp_path, text) == [
        LabelledImage(str(tmp_path / "a.jpg"), "cat"),
        LabelledImage(str(tmp_path / "c.jpg"), "seal"),
    ]
    assert "NA" not in generate_starter_rules(tmp_path / "labels.csv")


@pytest.mark.parametrize("label", ["?", "Unknown"])
def test_uncertain_label_error_suggests_group_label(tmp_path, label):
    with pytest.raises(hybrid.HybridError, match="give a group if you know one"):
        read_table_text(tmp_path, f"file,label\na.jpg,{label}\n")
