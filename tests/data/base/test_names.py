from fieldwise.data.base.names import has_id_name


def test_ids_are_told_from_words_that_end_in_id():
    ids = ["id", "user_id", "userId", "userID", "Movie ID ", "userid", "USERID", "uid", "a.itemid"]
    ids += ["jobid", "imdbid", "uuid", "sku", "prepaidId", "città_id"]
    others = ["bid", "paid", "maxbid", "max_bid", "amountPaid", "is_valid", "grid", "id_count"]
    others += ["price_per_sku", "width", ""]
    assert [name for name in ids + others if has_id_name(name)] == ids
