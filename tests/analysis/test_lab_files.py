"""Each lab file gives the expected traces, or an error that names the column or the line."""

import random
import re
import zipfile

import numpy as np
import openpyxl
import pytest

import ohmtorch as om

SIGNS = 2 * ([1] * 8 + [-1] * 8)


def simulate_conductances():
    conductances = [20.0]
    for sign in SIGNS:
        conductances.append(round(0.8 * conductances[-1] + 10 + 6 * sign, 2))
    return conductances[1:]


CONDUCTANCES = simulate_conductances()
#: The fields that a row's template may use.
RECORDS = [
    {
        "index": index,
        "sign": sign,
        "word": "up" if sign > 0 else "down",
        "opposite_sign": -sign,
        "volts": -1.5 * sign,
        "g": conductance,
        "r": 1 / conductance,
        "comma_g": str(conductance).replace(".", ","),
        "milli_g": conductance / 1000,
        "cycle": index // 16,
        "in_cycle": index % 16,
        "in_run": index % 8,
        "signed_in_run": sign * (index % 8 + 1),
        "total": 10 * (index + 1),
        "total_in_run": 10 * (index % 8 + 1),
        "bias": (0.1, -0.2)[index % 2],
        "current": conductance * (1, -2)[index % 2],
        "noise": round(25 + np.sin(index**2), 3),
    }
    for index, (sign, conductance) in enumerate(zip(SIGNS, CONDUCTANCES, strict=True))
]


def format_rows(template, **fields):
    return [template.format(**record, **fields) for record in RECORDS]


@pytest.fixture
def read_lines(tmp_path):
    def read_file(*lines):
        path = tmp_path / "lab.csv"
        path.write_text("\n".join(lines), encoding="utf-8")
        return om.read_traces(path)

    return read_file


def assert_traces(traces, device_count=1, pulse_count=1):
    assert len(traces) == device_count
    for trace in traces:
        assert trace.pulses.tolist() == [pulse_count * sign for sign in SIGNS]
        assert trace.values.tolist() == pytest.approx(CONDUCTANCES, rel=1e-12)


@pytest.mark.parametrize(
    "header, template",
    [
        ("direction,pulses,G", "{word},10,{g}"),
        ("n_pulses,direction,G", "10,{sign},{g}"),
        ("number of pulses,polarity,G", "10,{sign},{g}"),
        ("direction,pulse number,G", "{word},10,{g}"),
        ("direction,N,G", "{word},10,{g}"),
        ("direction,PulseCount,G", "{word},10,{g}"),
        ("voltage,count,G", "{volts},10,{g}"),
        ("voltage,pulses,G", "{volts},10,{g}"),
        ("pulse number,direction,G", "{total},{word},{g}"),
        ("pulse,direction,G", "{total_in_run},{word},{g}"),
    ],
)
def test_counts_multiply_directions(read_lines, header, template):
    assert_traces(read_lines(header, *format_rows(template)), pulse_count=10)


@pytest.mark.parametrize(
    "header, template",
    [
        ("# pulse,G", "{sign},{g}"),
        ("# time (s) pulse G (uS)", "{index} {sign} {g}"),
        ("pulse G", "{sign} {comma_g}"),
        ("pulse,G", "{sign},{g} µS"),
        ("pulse,value", "{sign},{r} kΩ"),
        ("pulse,value,unit", "{sign},{r},kOhm"),
        ("voltage,value\nV,Ohm", "{volts},{r}"),
        ("t,voltage,dev 1\ns,V,-", "{index},{volts},{g}"),
        ("pulse,R at read voltage", "{sign},{r}"),
        ("voltage,Rcell", "{volts},{r}"),
        ("voltage,1/R (1/Ω)", "{volts},{g}"),
        ("voltage,Id (A)", "{volts},-{g}"),
        ("voltage,dev 1", "{volts},-{g}"),
        ("pulse,current", "{sign},-{g}"),
        ("pulse,voltage,current", "{sign},-0.1,-{g}"),
        ("pulse,read voltage (V),current (A)", "{sign},{bias},{current}"),
        ("pulse,V_read,G", "{sign},{bias},{g}"),
        ("polarity,direction,G", "{opposite_sign},{word},{g}"),
        ("direction,voltage,width (ns),G", "{word},{volts},100,{g}"),
        ("pulse,G,G std,ΔG,G before,log G", "{sign},{g},0.1,{sign},{noise},{noise}"),
        ("pulse,G,R,normalized G", "{sign},{g},{r},{milli_g}"),
        ("pulse,G,G", "{sign},{g},{g}"),
        ("pulse,dev 1,temperature", "{sign},{g},{noise}"),
        ("pulse,G,T,pressure,setup", "{sign},{g},{noise},{noise},old"),
        ("sample,pulse,G", "{index},{sign},{g}"),
        ("i,pulse,value", "{index},{sign},{g}"),
        ("no,pulse,G", "#{index},{sign},{g}"),
        ("phase,type,G", "{word},RRAM,{g}"),
        ("cycle,pulse no,direction,G", "{cycle},{in_run},{word},{g}"),
        ("time,pulse,G", "{in_cycle}.5,{sign},{g}"),
    ],
)
def test_unambiguous_columns_give_the_trace(read_lines, header, template):
    assert_traces(read_lines(header, *format_rows(template)))


@pytest.mark.parametrize(
    "header, template, message",
    [
        ("direction,voltage,G", "{word},1.{in_run},{g}", "amplitude under 'voltage'"),
        ("pulse,pulse width (ns),G", "{sign},{total},{g}", "'pulse width \\(ns\\)' varies"),
        ("pulse,Vg,G", "{sign},1.{in_run},{g}", "'Vg' varies"),
        ("pulse,T (K),G", "{sign},3{cycle}0,{g}", "'T \\(K\\)' varies"),
        ("pulse,batch,G", "{sign},b{cycle},{g}", "'batch' is not a recognised column"),
        ("pulse,G,second", "{sign},{g},{g}", "'second' is not a recognised column"),
        ("pulse,G 1,R 2", "{sign},{g},{r}", "'R 2' and 'G 1'"),
        ("pulse,a [uS],b [MOhm]", "{sign},{g},{r}", "'b .MOhm.' and 'a .uS.'"),
        ("pulse,G,G", "{sign},{g},{milli_g}", "named 'G'"),
        ("pulse,log G", "{sign},{g}", "no column of conductances .*'log G'"),
        ("pulse 1,G 1,pulse 2,G 2", "{sign},{g},{volts},{g}", "'pulse 1' and 'pulse 2'"),
        ("direction,pulses,G", "{word},{total},{g}", "'pulses' may be running totals"),
        ("pulse,G", "{signed_in_run},{g}", "'pulse' may be running totals"),
        ("direction,count,repeats,G", "{word},2,3,{g}", "'count' and 'repeats'"),
        ("voltage,current", "{volts},{sign}e-6", "sign under 'current'"),
        ("pulse,bias,dev 1", "{sign},{bias},{g}", "'bias' varies"),
        ("pulse,Vread,I", "{sign},{cycle},{g}", "line 2: the read voltage under 'Vread'"),
        ("time,pulse,G", "{noise},{sign},{g}", "'time' are out of order"),
        ("pulse G 1 G 2", "{sign} {g} {g}", "line 2 has fewer cells"),
        ("pulse,G,note", '{sign},{g},"open', "line 2 has a quotation mark"),
    ],
)
def test_ambiguous_columns_raise_with_their_name(read_lines, header, template, message):
    with pytest.raises(om.MeasurementError, match=message):
        read_lines(header, *format_rows(template))


@pytest.mark.parametrize(
    "header, labels",
    [
        ("wafer,device", ["w1,a", "w1,b", "w2,a"]),
        ("row,col", ["0,0", "0,1", "1,0"]),
        ("x,y", ["0,0", "0,1", "1,0"]),
        ("WL,BL", ["0,0", "0,1", "1,0"]),
        ("device", ["#1", "spare", "#2"]),
        ("device", ["#a", "#b", "#c"]),
    ],
)
def test_all_identifier_columns_separate_interleaved_devices(read_lines, header, labels):
    rows = [f"{label},{row}" for row in format_rows("{sign},{g}") for label in labels]
    traces = read_lines(f"{header},pulse,G", *rows)
    assert_traces(traces, device_count=3)
    assert [trace.name for trace in traces] == [label.replace(",", " ") for label in labels]


def test_comments_are_skipped_and_ambiguous_comments_raise(read_lines):
    rows = format_rows("a,{sign},{g}")
    comments = ["# probe lifted", "% retry", "// 2, 3", "#a,1,999"]
    assert_traces(read_lines("device,pulse,G", *rows[:5], *comments, *rows[5:]))
    with pytest.raises(om.MeasurementError, match="line 34: '#b' under 'device'"):
        read_lines("device,pulse,G", *rows, "#b,1,999")


@pytest.mark.parametrize("missing", ["#N/A", "9.91E+37"])
def test_a_missing_read_keeps_its_pulse(read_lines, missing):
    (trace,) = read_lines("G,pulse", "1,1", f"{missing},1", "2,-1")
    np.testing.assert_array_equal([trace.pulses, trace.values], [[1, 1, -1], [1, np.nan, 2]])


@pytest.mark.parametrize(
    "header, template",
    [
        ("time (s),pulse,G", "{index}.25,{sign},{g}"),
        ("index,pulse,G", "{index},{sign},{g}"),
        ("pulse,direction,G", "{index},{word},{g}"),
        ("timestamp,pulse,G", "2024-05-01 10:00:{index:02},{sign},{g}"),
        ("time,pulse,G", "1.5.2024 10:{index:02}:00,{sign},{g}"),
        ("cycle,step,pulse,G", "{cycle},{in_cycle},{sign},{g}"),
    ],
)
@pytest.mark.parametrize("order", ["reversed", "shuffled", "by value", "by direction"])
def test_rows_are_sorted_by_time_or_index(read_lines, header, template, order):
    rows = format_rows(template)
    indices = range(len(SIGNS))
    indices = {
        "reversed": indices[::-1],
        "shuffled": random.Random(0).sample(indices, len(indices)),
        "by value": np.argsort(CONDUCTANCES),
        "by direction": np.argsort(SIGNS, kind="stable"),
    }[order]
    assert_traces(read_lines(header, *(rows[index] for index in indices)))


def test_gaps_in_pulse_numbers_are_pulses_without_reads(read_lines):
    rows = ["1,up,1", "2,up,2", "5,up,5", "6,down,4", "7,down,3"]
    assert read_lines("pulse no,direction,G", *rows)[0].pulses.tolist() == [1, 1, 3, -1, -1]
    with pytest.raises(om.MeasurementError, match="line 5: 'pulse no' skips pulses"):
        read_lines("pulse no,direction,G", *rows[:3], rows[4])


def test_a_repeated_pulse_number_is_a_second_read(read_lines):
    rows = ["1,up,1", "1,up,1", "2,up,2", "2,up,2", "3,down,1", "3,down,1"]
    assert read_lines("pulse no,direction,G", *rows)[0].pulses.tolist() == [1, 0, 1, 0, -1, 0]


def test_totals_below_the_data_are_ignored(read_lines):
    assert_traces(read_lines("t,pulse,G", *format_rows("{index},{sign},{g}"), "Total,0,1600"))


def test_a_timer_may_restart_with_each_run(read_lines):
    assert_traces(read_lines("time,pulse,G", *format_rows("{in_run}.0{index:02},{sign},{g}")))


def test_a_second_table_needs_a_device_column_unless_it_continues_the_first(read_lines):
    rows = format_rows("{sign},{g}")
    assert_traces(read_lines("pulse,G", *rows[:12], "pulse,G", *rows[12:]))
    timed_rows = format_rows("{index},{sign},{g}")
    assert_traces(read_lines("t,pulse,G", *timed_rows[:16], "t,pulse,G", *timed_rows[16:]))
    for separator in "pulse,G", "# device 2":
        with pytest.raises(om.MeasurementError, match="line 34 starts a new table"):
            read_lines("pulse,G", *rows, separator, *rows)


@pytest.mark.parametrize(
    "header, template",
    [
        ("pulse,G1 (µS),G2 (mS)", "{sign},{g},{milli_g}"),
        (",left,right\npulse,G,G", "{sign},{g},{g}"),
        ("pulse,DUT_A,DUT_B", "{sign},{g},{g}"),
    ],
)
def test_device_columns_are_converted_to_one_unit(read_lines, header, template):
    assert_traces(read_lines(header, *format_rows(template)), device_count=2)


def test_units_in_cells_are_converted_to_the_first(read_lines):
    (trace,) = read_lines("pulse,G", "1,500 nS", "1,2 uS", "-1,0.001mS")
    assert trace.values.tolist() == pytest.approx([500, 2000, 1000])


@pytest.mark.parametrize(
    "cells, message",
    [
        (["950", "1.050"], "the point in '1.050'"),
        (["2,5", "1.125"], "the point in '1.125'"),
        (["1", "2 5"], "'2 5' under 'G' is not a number"),
        (["1", "1.2.3"], "'1.2.3' under 'G' is not a number"),
        (["1", "10³"], "under 'G' is not a number"),
    ],
)
def test_ambiguous_numbers_are_rejected(read_lines, cells, message):
    with pytest.raises(om.MeasurementError, match=f"line 3: .*{message}"):
        read_lines("pulse;G", *(f"1;{cell}" for cell in cells))


def test_up_and_down_columns_follow_devices_cycles_and_counts(read_lines):
    rows = [
        f"{device},{cycle},{10 * (step + 1)},{CONDUCTANCES[16 * cycle + step]},"
        f"{CONDUCTANCES[16 * cycle + step + 8]}"
        for device in "ab"
        for cycle in range(2)
        for step in range(8)
    ]
    traces = read_lines("device,cycle,pulse number,up,down", *rows)
    assert_traces(traces, device_count=2, pulse_count=10)


def test_up_and_down_columns_may_alternate(read_lines):
    rows = [f"{record['g']}," if record["sign"] > 0 else f",{record['g']}" for record in RECORDS]
    assert_traces(read_lines("step,up,down", *(f"{index},{row}" for index, row in enumerate(rows))))


def make_workbook(header=("pulse", "G")):
    workbook = openpyxl.Workbook()
    for row in [header, *zip(SIGNS, CONDUCTANCES, strict=True)]:
        workbook.active.append(row)
    return workbook


def read_workbook(workbook, directory, edit_xml=lambda xml: xml):
    workbook.save(directory / "saved.xlsx")
    with (
        zipfile.ZipFile(directory / "saved.xlsx") as source,
        zipfile.ZipFile(directory / "lab.xlsx", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, edit_xml(source.read(name)))
    return om.read_traces(directory / "lab.xlsx")


def test_cells_outside_the_declared_dimension_are_read(tmp_path):
    def shrink_dimension(xml):
        return xml.replace(b'<dimension ref="A1:B33"', b'<dimension ref="A1:A9"')

    assert_traces(read_workbook(make_workbook(), tmp_path, shrink_dimension))


def test_a_formula_needs_a_stored_result(tmp_path):
    def store_result(xml):
        return re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>%r</v>" % CONDUCTANCES[3], xml)

    workbook = make_workbook()
    workbook.active["B5"] = "=1/0.02"
    assert_traces(read_workbook(workbook, tmp_path, store_result))
    with pytest.raises(om.MeasurementError, match="line 5: the formula under 'G'"):
        read_workbook(workbook, tmp_path)


def test_merged_cells_apply_to_all_their_rows_except_in_a_response(tmp_path):
    workbook = make_workbook()
    workbook.active.merge_cells("A2:A9")
    assert_traces(read_workbook(workbook, tmp_path))
    workbook.active.merge_cells("B4:B5")
    with pytest.raises(om.MeasurementError, match="line 5: cells under 'G' are merged"):
        read_workbook(workbook, tmp_path)


def test_hidden_row_raises_with_its_line(tmp_path):
    workbook = make_workbook()
    workbook.active.row_dimensions[7].hidden = True
    with pytest.raises(om.MeasurementError, match="line 7 is a hidden row"):
        read_workbook(workbook, tmp_path)


def test_sheets_are_converted_to_one_unit(tmp_path):
    workbook = make_workbook(("pulse", "G (uS)"))
    sheet = workbook.create_sheet("second")
    for row in [
        ("pulse", "R (kOhm)"),
        *((record["sign"], 1000 * record["r"]) for record in RECORDS),
    ]:
        sheet.append(row)
    assert_traces(read_workbook(workbook, tmp_path), device_count=2)
    sheet["B1"] = "I (uA)"
    with pytest.raises(om.MeasurementError, match=r"'G \(uS\)' and 'I \(uA\)'"):
        read_workbook(workbook, tmp_path)


def test_the_device_limit_is_checked_before_the_traces():
    with pytest.raises(om.MeasurementError, match="limits are 1000 devices"):
        om.fit_device([om.PulseTrace(str(index), [1], [1.0]) for index in range(1001)])
