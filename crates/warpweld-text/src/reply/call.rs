//! Tool calls, and the forms in which models write them.

use serde_json::{Deserializer, Map, Value};

/// A function that a model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
}

/// A call that a model made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// Its arguments, by name.
    pub arguments: Map<String, Value>,
}

/// How a model writes a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallForm {
    /// Qwen2.5's and Qwen3's: `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`.
    #[default]
    Json,
    /// Qwen3-Coder's: `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`.
    Xml,
    /// Llama 3's: the whole reply is `{"name": "f", "parameters": {"a": 1}}`.
    Llama,
}

/// Why some text is not a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoCall {
    /// More text could make it one.
    Unfinished,
    Malformed,
}

impl ToolCall {
    /// Reads what stands between `<tool_call>` and `</tool_call>`, in either of Qwen's forms.
    pub(super) fn tagged(text: &str, tools: &[Tool]) -> Result<Self, NoCall> {
        if let Some(function) = text.trim_start().strip_prefix("<function=") {
            return Self::from_xml(function, tools);
        }
        match serde_json::from_str(text) {
            Ok(object) => Self::from_json(object).ok_or(NoCall::Malformed),
            Err(error) if error.is_eof() => Err(NoCall::Unfinished),
            Err(_) => Err(NoCall::Malformed),
        }
    }

    /// Reads a reply that is nothing but calls in Llama's form. Only their names tell them from
    /// other JSON.
    pub(super) fn bare(mut text: &str, tools: &[Tool]) -> Option<Vec<Self>> {
        let mut calls = Vec::new();
        while !text.is_empty() {
            let mut objects = Deserializer::from_str(text).into_iter();
            let call = Self::from_json(objects.next()?.ok()?)?;
            tools.iter().find(|tool| tool.name == call.name)?;
            calls.push(call);
            text = text[objects.byte_offset()..].trim_start_matches([';', ' ', '\n']);
        }
        Some(calls)
    }

    fn from_json(mut object: Map<String, Value>) -> Option<Self> {
        let arguments = match object.remove("arguments").or_else(|| object.remove("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::Object(arguments)) => arguments,
            Some(quoted) => serde_json::from_str(quoted.as_str()?).ok()?,
        };
        Some(Self { name: object.get("name")?.as_str()?.into(), arguments })
    }

    /// `text` follows `<function=`.
    fn from_xml(text: &str, tools: &[Tool]) -> Result<Self, NoCall> {
        let (name, mut rest) = text.split_once('>').ok_or(NoCall::Unfinished)?;
        let tool = tools.iter().find(|tool| tool.name == name);
        let schema = tool.map_or(&Value::Null, |tool| &tool.parameters);
        let mut arguments = Map::new();
        while let Some(parameter) = rest.trim_start().strip_prefix("<parameter=") {
            let (key, parameter) = parameter.split_once('>').ok_or(NoCall::Unfinished)?;
            let (text, after) = parameter.split_once("</parameter>").ok_or(NoCall::Unfinished)?;
            let text = text.strip_prefix('\n').unwrap_or(text);
            let text = text.strip_suffix('\n').unwrap_or(text);
            arguments
                .insert(key.into(), typed(text, &Types::of(&schema["properties"][key], schema)));
            rest = after;
        }
        let whole = rest.trim() == "</function>";
        whole.then(|| Self { name: name.into(), arguments }).ok_or(NoCall::Malformed)
    }
}

/// The value that an XML parameter spells. A string has no quotes there, so only the schema can
/// tell `123` from `"123"`.
fn typed(text: &str, types: &Types) -> Value {
    // Templates print past calls as Python does, and models follow them.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    match serde_json::from_str(json) {
        Ok(Value::Null) if types.null => Value::Null,
        Ok(value) if !types.string => value,
        _ => text.into(),
    }
}

/// Which of the types that XML leaves ambiguous a schema allows.
#[derive(Default)]
pub(super) struct Types {
    pub string: bool,
    null: bool,
}

impl Types {
    /// The most subschemas that are looked at. References may form a cycle.
    const MOST_SCHEMAS: usize = 256;

    /// `root` is what references in `schema` point into.
    pub fn of(schema: &Value, root: &Value) -> Self {
        let (mut types, mut pending) = (Self::default(), vec![schema]);
        for _ in 0..Self::MOST_SCHEMAS {
            let Some(schema) = pending.pop() else { break };
            let listed = |key: &str| match schema.get(key) {
                Some(Value::Array(items)) => &items[..],
                one => one.map_or(&[][..], std::slice::from_ref),
            };
            let values = || listed("enum").iter().chain(schema.get("const"));
            types.string |=
                listed("type").contains(&"string".into()) || values().any(Value::is_string);
            types.null |= listed("type").contains(&"null".into()) || values().any(Value::is_null);
            pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed));
            pending
                .extend(schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?)));
        }
        types
    }
}
