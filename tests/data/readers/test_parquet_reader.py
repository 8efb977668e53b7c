from data.sample_files import (
    CSV_TEXT,
    assert_equivalent_to_sample_table,
    assert_file_is_rejected,
    convert_csv_to_parquet,
)


def test_parquet_gives_the_same_rows_as_csv(tmp_path):
    assert_equivalent_to_sample_table(tmp_path, convert_csv_to_parquet(CSV_TEXT))


def test_truncated_parquet_file_is_rejected(tmp_path):
    content = convert_csv_to_parquet(CSV_TEXT)[:-20]
    assert_file_is_rejected(tmp_path, content, "is a corrupt or truncated Parquet file")
