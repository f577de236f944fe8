//! Tests of how files, as people save them, become items.

use super::{FileFormat::*, *};

fn items(bytes: impl AsRef<[u8]>, format: FileFormat) -> Vec<String> {
    parse(bytes.as_ref(), format, &CsvOptions::default()).unwrap()
}

fn error(bytes: impl AsRef<[u8]>, format: FileFormat) -> String {
    parse(bytes.as_ref(), format, &CsvOptions::default())
        .unwrap_err()
        .to_string()
}

#[test]
fn a_csv_file_gives_the_same_items_however_it_is_saved() {
    let expected = [
        r#"{"name":"Zoë","note":"a\nb"}"#,
        r#"{"name":"007","note":"$(x)"}"#,
    ];
    let clean = "name,note\nZoë,\"a\nb\"\n007,$(x)\n";
    let utf16: Vec<_> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(items(utf16, Csv), expected);
    for saved in [
        clean.to_owned(),
        clean.trim_end().to_owned(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        format!("sep=:\n{}", clean.replace(',', ":")),
        format!("\n,\n{clean}\n,\n  \n"),
        ",name,note ,\n,Zoë,\"a\nb\",\n,\"007\",$(x)\n".to_owned(),
    ] {
        assert_eq!(items(&saved, Csv), expected, "{saved:?}");
    }
    assert_eq!(
        items("имя,год\n\"5\"\" \",2\"\n", Csv),
        [r#"{"имя":"5\" ","год":"2\""}"#]
    );
    assert_eq!(items("a, b\n1, 2\n", Csv), [r#"{"a":"1","b":"2"}"#]);
    assert_eq!(items("a;b, c\n1;2\n", Csv), [r#"{"a":"1","b, c":"2"}"#]);
    assert_eq!(items("a\nx;y\nz\nw\n", Csv)[0], r#"{"a":"x;y"}"#);
}

#[test]
fn an_ambiguous_csv_file_is_refused_with_its_line() {
    for (text, start) in [
        ("a,b;c\n1,2;3\n", "line 1 could be split by ',' or by ';'"),
        (
            "Report\n\na;b\n1;2\n",
            "line 1 has one column, but later rows are split by ';'",
        ),
        (
            "Report,\na,b\n1,2\n",
            "line 2 has 2 fields, but line 1 names 1 columns",
        ),
        (
            "a,b\n\"1\n1\",2\n\n\n3\n",
            "line 6 has 1 fields, but line 1 names 2 columns",
        ),
        ("a,b\n1,2,3\n", "line 2 has 3 fields"),
        ("a,b\n1,\"2\n3,4\n", "line 2 has a quote that is not closed"),
        ("a,b\n1,2\na,b\n", "line 3 repeats the header"),
        ("1,x\n2,y\n", "line 1 has \"1\", so it seems not"),
        ("a b,a-b\n1,2\n", r#"line 2 has the fields "a b" and "a-b""#),
        (
            "a,b\n1,\"x\n2,\"y\"\n3,z\n",
            "line 2 has a quote that is not closed",
        ),
        ("north,12\neast,7\n", "line 1 has \"12\", so it seems not"),
        ("a,b\n1,2\n\u{feff}a,b\n", "line 3 repeats the header"),
        ("a;b, c\nx;1,5\ny;7,1;\n", "line 1 could be split by"),
        (",b\n1,2\n", "line 1 has no name for column 1"),
        ("a,b\n", "it has no items"),
        ("", "it has no items"),
    ] {
        assert!(
            error(text, Csv).starts_with(start),
            "{text:?}: {}",
            error(text, Csv)
        );
    }
    assert_eq!(
        error(b"a\nZo\xeb\n", Csv),
        "line 2 is not UTF-8; save the file as UTF-8"
    );
}

#[test]
fn options_settle_what_a_csv_file_leaves_open() {
    let options = CsvOptions {
        delimiter: Some(b';'),
        columns: vec!["a".into(), "b".into()],
        has_header: false,
    };
    assert_eq!(
        parse(b"1,5;2\n", Csv, &options).unwrap(),
        [r#"{"a":"1,5","b":"2"}"#]
    );
}

#[test]
fn json_objects_may_be_on_lines_indented_or_in_an_array() {
    for text in [
        "{\"a\":1.50}\r\n\r\n{\"a\":\" \"}",
        "[\n {\n  \"a\":1.50\n },\n {\"a\":\" \"}\n]\n",
    ] {
        assert_eq!(items(text, Jsonl), [r#"{"a":1.50}"#, r#"{"a":" "}"#]);
    }
    assert_eq!(error("{}\n\n7\n", Jsonl), "line 3 is not a JSON object");
    assert!(error("{}\n{\"a\":}\n", Jsonl).starts_with("line 2 is not valid JSON"));
}

#[test]
fn lines_of_text_stay_as_they_are_up_to_the_limit() {
    assert_eq!(items("\u{feff} a,b \r\n\r\n$(c)", Text), [" a,b ", "$(c)"]);
    assert_eq!(
        error("x\n".repeat(MAX_ITEMS as usize + 1), Text),
        "it has more than 1000000 items"
    );
}
