"""Real files of other messages equal the protobuf library's reading of them."""

import pytest
from google.protobuf import unknown_fields

import streamrec as sr
from streamrec import _proto
from tests.support.messages import assert_equals_library, class_of, file_of, is_map, is_repeated

# The numbers and types are those that the files use. The names are ours.
RANKING = {
    "Ranking": ["repeated Example documents = 1", "Example query = 2"],
    "Example": ["Features features = 1"],
    "Features": ["map<string, Feature> by_name = 1"],
    "Feature": ["oneof kind Strings strings = 1", "oneof kind Floats floats = 2", "oneof kind Ints ints = 3"],
    "Strings": ["repeated bytes values = 1"],
    "Floats": ["repeated float values = 1"],
    "Ints": ["repeated int64 values = 1"],
}
GENOMICS = {
    "Variant": [
        "string reference = 6", "repeated string alternates = 7", "double quality = 8",
        "repeated string filters = 9", "map<string, Values> info = 10", "repeated Call calls = 11",
        "int64 end = 13", "string contig = 14", "int64 start = 16", "repeated string names = 3",
    ],
    "Call": [
        "map<string, Values> info = 2", "string phase_set = 5", "repeated double likelihoods = 6",
        "repeated int32 genotype = 7", "string sample = 9", "bool phased = 10",
    ],
    "Values": ["repeated Value values = 1"],
    "Value": [
        "oneof kind int32 null = 1", "oneof kind double number = 2", "oneof kind string text = 3",
        "oneof kind bool flag = 4", "oneof kind Values list = 6", "oneof kind int32 integer = 7",
    ],
    "Read": [
        "string fragment = 4", "bool proper = 5", "bool duplicate = 6", "int32 fragment_length = 7",
        "int32 number = 8", "int32 reads = 9", "bool failed = 10", "Alignment alignment = 11",
        "bool secondary = 12", "bool supplementary = 13", "string bases = 14",
        "repeated int32 qualities = 15", "Position mate = 16", "map<string, Values> info = 17",
    ],
    "Alignment": ["Position position = 1", "int32 quality = 2", "repeated Operation cigar = 3"],
    "Position": ["string contig = 1", "int64 offset = 2", "bool reverse = 3"],
    "Operation": ["int32 kind = 1", "int64 length = 2"],
    "Gff": [
        "Range range = 1", "string source = 2", "string type = 3", "double score = 4", "int32 strand = 5",
        "int32 phase = 6", "map<string, string> attributes = 7",
    ],
    "Range": ["string contig = 1", "int64 start = 2", "int64 end = 3"],
    "Fastq": ["string id = 1", "string description = 2", "string bases = 3", "string qualities = 4"],
    "Bed": [
        "string contig = 1", "int64 start = 2", "int64 end = 3", "string name = 4", "double score = 5",
        "int32 strand = 6", "int64 thick_start = 7", "int64 thick_end = 8", "string colour = 9",
        "int32 blocks = 10", "string block_sizes = 11", "string block_starts = 12",
    ],
}  # fmt: skip
FILES = {
    "tensorflow__ranking/test_numerical_elwc.tfrecord": "Ranking",
    "tensorflow__ranking/tfrbert_elwc_test.tfrecord": "Ranking",
    "tensorflow__ranking/train_elwc.tfrecord": "Ranking",
    "google__nucleus/test.sam.golden.tfrecord": "Read",
    "google__nucleus/test_features.gff.tfrecord": "Gff",
    "google__nucleus/test_features.gff.tfrecord.gz": "Gff",
    "google__nucleus/test_reads.fastq.tfrecord.gz": "Fastq",
    "google__nucleus/test_reads.tfrecord.gz": "Fastq",
    "google__nucleus/test_regions.bed.tfrecord.gz": "Bed",
    "google__nucleus/test_samples.vcf.golden.tfrecord": "Variant",
}


def compared(path, message):
    with sr.read_records(path) as records:
        payloads = [record.data for record in records]
    with sr.read_batches(path, sr.Protobuf(message), batch_size=len(payloads)) as batches:
        (batch,) = batches
    assert_equals_library(batch, message, payloads)
    return payloads


def has_unknown_fields(message):
    inner = []
    for field, value in message.ListFields():
        if is_map(field):
            inner += value.values() if field.message_type.fields_by_name["value"].message_type else []
        elif field.message_type:
            inner += value if is_repeated(field) else [value]
    return len(unknown_fields.UnknownFieldSet(message)) or any(map(has_unknown_fields, inner))


@pytest.mark.parametrize("name", FILES)
def test_ranking_and_genomics_files(corpus, expected, name):
    message = class_of(file_of(RANKING | GENOMICS), FILES[name])
    payloads = compared(corpus / "records" / name, message)
    assert len(payloads) == expected["records"][f"records/{name}"]["count"]
    assert not any(has_unknown_fields(message.FromString(payload)) for payload in payloads)


def test_event_files(corpus):
    paths = sorted(corpus.glob("events/*/*"))
    assert paths
    for path in paths:
        compared(path, _proto.Event)
