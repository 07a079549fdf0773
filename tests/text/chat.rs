//! Conversations: their templates, and which of their tokens count.

use crate::fixtures::WorkDir;
use crate::support::*;
use serde_json::json;

fn with_template(template: &str) -> WorkDir {
    let dir = work_dir();
    dir.put("tiny/chat_template.jinja", template);
    dir
}

/// The text of a conversation's tokens, and that of its targets.
fn encoded(dir: &WorkDir, line: &str) -> [String; 2] {
    dir.put("chat.jsonl", line);
    let text = open_model(dir).tokenizer().unwrap().decode(&documents(dir, &["chat.jsonl"])[0]).unwrap();
    [text, targets(dir, &packed(dir, &["chat.jsonl"], 200))]
}

#[test]
fn there_is_one_bos_though_the_template_and_the_tokenizer_each_add_one() {
    assert_eq!(encoded(&work_dir(), &conversation(&["q", "r"]))[0], "<s>u:q<end>\na:r<end>\n");
}

#[test]
fn both_ends_of_turn_count_though_that_token_is_also_the_padding() {
    assert_eq!(encoded(&work_dir(), &conversation(&["hi", "yes", "why", "no", "oh"]))[1], "yes<end>no<end>");
}

#[test]
fn an_unmarked_answer_may_be_one_token_or_end_in_a_space() {
    let line = conversation(&["x", "x", "y ", "y "]);
    assert_eq!(encoded(&work_dir(), &line)[1], "x<end>y <end>");
    let no_end_of_turn = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}{{ 'a:' if add_generation_prompt }}";
    assert_eq!(encoded(&with_template(no_end_of_turn), &line)[1], "xy ");
}

#[test]
fn generation_blocks_decide_what_counts_and_take_white_space_as_other_blocks_do() {
    let dir = with_template(
        "{% for m in messages %}\r\n{{ m.role.upper()[:1] }}>\r\n  {% if m.role == 'assistant' %}\r\n  {% generation %}\r\n\
         {{ m.content.strip() }}!  {%- endgeneration -%}  <end>\r\n  {% else %}\r\n{{ m.content }}\r\n  {% endif %}\r\n{% endfor %}",
    );
    assert_eq!(
        encoded(&dir, &conversation(&["q", " r ", "s", "u"])),
        ["U>\nq\nA>\nr!<end>\nU>\ns\nA>\nu!<end>\n", "r!u!"]
    );
}

#[test]
fn a_template_may_give_only_the_last_answer_a_preamble() {
    let dir = with_template(
        &TEMPLATE
            .replace("{{ m.content }}", "{{ '[]' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
    );
    assert_eq!(encoded(&dir, &conversation(&["q", "r", "s", "u"]))[1], "r<end>[]u<end>");
}

#[test]
fn tools_are_written_as_python_writes_json() {
    let dir =
        with_template(&format!("{{{{ tools | tojson }}}}{{{{ tools[0].a | tojson(indent=1) }}}}{TEMPLATE}"));
    let line = conversation(&["q", "r"]).replacen('{', r#"{"tools": [{"z": "<&", "a": [1, true]}], "#, 1);
    assert_eq!(
        encoded(&dir, &line)[0],
        "[{\"z\": \"<&\", \"a\": [1, true]}][\n 1,\n true\n]<s>u:q<end>\na:r<end>\n"
    );
}

#[test]
fn conversations_are_packed_whole_and_one_that_is_too_long_is_cut() {
    let dir = work_dir();
    // Each has nine tokens beside its two messages.
    let lines = [["q", "r"], ["q", "s"], ["q", "u"], ["q", "abcdefghijklmnopqrs"], ["q", "v"]];
    dir.put("chat.jsonl", lines.map(|contents| conversation(&contents)).concat());
    let sequences = sequences(&dir, &["chat.jsonl"], 24).unwrap();
    assert_eq!((sequences.count(), sequences.cut_conversations), (4, 1));
    let batches = [0, 1, 2, 3].map(|number| sequences.batch([Some(number)]).unwrap());
    assert_eq!(
        batches.each_ref().map(|batch| targets(&dir, batch)),
        ["r<end>s<end>", "u<end>", "abcdefghijklmnopq", "v<end>"]
    );
    assert_eq!(batches[0].positions, Vec::from_iter((0..11).chain(0..11).chain(0..2)));
    assert_eq!([batches[0].tokens[9], batches[0].tokens[11]], [END_OF_TURN, BOS]);
}

#[test]
fn a_conversation_whose_answers_cannot_be_told_is_refused() {
    let good = conversation(&["q", "r"]);
    let parts =
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}]}).to_string();
    let longer = conversation(&["q", "r", "s", "u"]);
    for (template, line, cause) in [
        (TEMPLATE, conversation(&["q"]), "no message has the role"),
        (TEMPLATE, conversation(&["\u{fdd0}q\u{fdd1}", "r"]), "the noncharacter \\u{fdd0}"),
        (TEMPLATE, parts, "message 1 has no \"content\""),
        (TEMPLATE, r#"{"messages": [{"from": "gpt", "value": "r"}]}"#.into(), "message 1 has no \"role\""),
        (
            &format!("{{{{ raise_exception('too long') if messages[2] }}}}{TEMPLATE}"),
            longer.clone(),
            "too long",
        ),
        // This one ends only the whole conversation with its token, so the first answer would run over the user's text.
        (&TEMPLATE.replace("{% endif %}", "{% else %}</s>{% endif %}"), longer, "{% generation %}"),
    ] {
        let dir = with_template(template);
        dir.put("chat.jsonl", format!("{good}{line}"));
        is_bad_data(&dir, "chat.jsonl", &["chat.jsonl, line 2", cause]);
    }
}

#[test]
fn a_missing_or_broken_template_matters_only_to_conversations() {
    for (settings, cause) in
        [(json!({}), "--chat-template"), (json!({"chat_template": "{% for messages"}), "Jinja")]
    {
        let dir = work_dir();
        dir.put("tiny/tokenizer_config.json", settings.to_string());
        dir.put("a.txt", "a");
        dir.put("chat.jsonl", conversation(&["q", "r"]));
        assert_eq!(documents(&dir, &["a.txt"]), [ids("a")]);
        is_bad_data(&dir, "chat.jsonl", &["line 1", cause]);
    }
}
