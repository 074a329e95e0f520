import json
import tracemalloc

import pytest

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import CorruptDataError
from evalfleet.records.base import decode_record
from evalfleet.records.results import CaseDigest, CaseResult, Results
from tests.support.results import make_run

SPECIAL_IDS = ['","cases":[', ',"input_digests":{', "\t]", "\\", "cases", "é\u2028"]


def create_results(case_count):
    ids = [*SPECIAL_IDS, *map(str, range(case_count))]
    results = make_run({"case": "ppfe"})[1]
    empty_arm = results.arms[0].model_copy(update={"cases": CompressedSequence(CaseResult)})
    arm = empty_arm.model_copy(
        update={"cases": CompressedSequence(CaseResult, (CaseResult(name, 2, 1) for name in ids))}
    )
    digests = CompressedSequence(CaseDigest, ((name, "0123456789abcdef") for name in ids))
    return results.model_copy(update={"arms": [arm, empty_arm], "input_digests": digests})


@pytest.fixture(scope="module", params=[10, 20_000], ids=["whole", "streamed"])
def encoded(request):
    results = create_results(request.param)
    return results, results.encode()


def test_encoding_equals_pydantics_and_round_trips(encoded):
    results, data = encoded
    assert json.loads(data) == json.loads(results.model_dump_json())
    assert data.count(b"\n") == 1
    assert decode_record(Results, data, "results.json") == results


def test_whitespace_and_key_order_do_not_affect_decoding(encoded):
    results, data = encoded
    reformatted = json.dumps(dict(reversed(json.loads(data).items())), indent="\t").encode()
    assert decode_record(Results, reformatted, "results.json") == results
    assert Results.decode_counts(data) == Results.decode_counts(reformatted) == (2, 1, 1)


def test_invalid_documents_raise_corrupt_data_error(encoded):
    _, data = encoded
    invalid_headers = [b"[%b]" % data, b" " * len(data), data.replace(b'"format":1', b'"format":2'), b"{" + data]
    invalid_bodies = [data[:-9], data * 2, data.replace(b'"id":"5"', b'"id":[]'), data.replace(b'"5"', b'"\xff"')]
    for document in invalid_headers + invalid_bodies:
        with pytest.raises(CorruptDataError):
            decode_record(Results, document, "results.json")
    for document in invalid_headers:
        with pytest.raises(CorruptDataError):
            Results.decode_counts(document)


def test_peak_memory_of_a_streamed_round_trip_is_close_to_the_document_size():
    results = create_results(20_000)
    decode_record(Results, results.encode(), "results.json")  # imports and schemas are not counted
    tracemalloc.start()
    decode_record(Results, data := results.encode(), "results.json")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2.5 * len(data)
