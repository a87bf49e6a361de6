//! Pictures' files, and their places in a prompt. `checks/test_picture_files.py` compares pixels with `transformers`.

use png::{BitDepth, ColorType};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use redlite_chat::scripted::noise;
use redlite_chat::{
    Chat, Conversation, Error, Language, Message, Picture, PictureError, Prompt, Request, Role, ToolCall,
};
use redlite_engine::scripted::Scripted;
use redlite_engine::{Pixels, Scheduling};
use redlite_synth::PICTURE_TOKENS;
use redlite_synth::vocabulary::TEMPLATE;

/// 48×32 pixels: the left half is (0, 100, 0), and the right (200, 100, 0).
const HALVES: [&[u8]; 4] = [
    include_bytes!("../pictures/halves.png"),
    include_bytes!("../pictures/halves.jpg"),
    include_bytes!("../pictures/halves.webp"),
    include_bytes!("../pictures/halves.gif"),
];
const TAKES_PARTS: &str = "{% for message in messages %}{% if message.content is string %}{{ message.content }}\
    {% else %}{% for part in message.content %}\
    {{ '#<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}\
    {% endfor %}{% endif %}{% endfor %}";

fn png(width: u32, height: u32, color: ColorType, samples: &[u8], orientation: u8) -> Picture {
    let (mut info, mut file) = (png::Info::with_size(width, height), Vec::new());
    let is_wide = samples.len() > (width * height) as usize * color.samples();
    (info.color_type, info.bit_depth) = (color, if is_wide { BitDepth::Sixteen } else { BitDepth::Eight });
    info.exif_metadata =
        Some([&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat().into());
    png::Encoder::with_info(&mut file, info).unwrap().write_header().unwrap().write_image_data(samples).unwrap();
    Picture::new(file).unwrap()
}

fn pixels(picture: &Picture) -> Vec<u8> {
    picture.resized(picture.size()).unwrap()
}

#[test]
fn each_format_is_read_and_a_cut_file_is_refused() {
    for (format, file) in HALVES.into_iter().enumerate() {
        let found = pixels(&Picture::new([file, b"trailing"].concat()).unwrap());
        let corners = found[..3].iter().chain(&found[found.len() - 3..]);
        assert!(corners.zip([0, 100, 0, 200, 100, 0]).all(|(a, b)| a.abs_diff(b) < 4), "{format}");
        let cut = Picture::new(file[..file.len() - 20].to_vec()).map_err(|error| error.to_string());
        assert!(cut.and_then(|cut| cut.resized([8, 8])).unwrap_err().contains("damaged"), "{format}");
    }
    for other in [&b""[..], b"BM\0\0", b"<svg/>", b"%PDF-1.7"] {
        assert_eq!(Picture::new(other.into()), Err(PictureError::Format));
    }
}

#[test]
fn changed_bytes_give_an_error_or_a_whole_picture() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for mut file in HALVES.into_iter().cycle().take(400).map(<[u8]>::to_vec) {
        let at = random.random_range(0..file.len());
        file[at] = random.random();
        let small = Picture::new(file).ok().filter(|picture| picture.size().iter().product::<usize>() < 1 << 16);
        assert!(small.is_none_or(|picture| picture.resized([4, 4]).ok().is_none_or(|found| found.len() == 48)));
    }
}

#[test]
fn limits_are_checked_from_the_header_alone() {
    let claiming = |width: u16, height: u16| {
        let mut file = HALVES[3].to_vec();
        file[6..10].copy_from_slice([width, height].map(u16::to_le_bytes).as_flattened());
        Picture::new(file).map(|picture| picture.size())
    };
    assert_eq!(claiming(16_320, 12_240), Ok([16_320, 12_240]));
    assert_eq!(claiming(16_000, 16_000), Err(PictureError::Pixels(16_000, 16_000)));
    assert_eq!([claiming(48, 9600).is_ok(), claiming(48, 9601) == Err(PictureError::Aspect(48, 9601))], [true; 2]);
    assert_eq!(Picture::new(vec![0; Picture::MOST_BYTES + 1]), Err(PictureError::Bytes));
}

#[test]
fn a_picture_is_turned_upright_and_laid_on_white() {
    let upright = ["123456", "321654", "654321", "456123", "142536", "415263", "635241", "362514"];
    for (orientation, expected) in (1..).zip(upright) {
        let picture = png(3, 2, ColorType::Grayscale, b"123456", orientation);
        assert_eq!(picture.size(), if orientation < 5 { [3, 2] } else { [2, 3] });
        assert_eq!(pixels(&picture), expected.bytes().flat_map(|grey| [grey; 3]).collect::<Vec<_>>(), "{orientation}");
    }
    let wide = |samples: &[u16]| Vec::from_iter(samples.iter().flat_map(|sample| sample.to_be_bytes()));
    assert_eq!(pixels(&png(2, 1, ColorType::GrayscaleAlpha, &[9, 0, 0, 51], 1)), [255, 255, 255, 204, 204, 204]);
    assert_eq!(pixels(&png(1, 1, ColorType::Grayscale, &wide(&[0x1280]), 1)), [0x12; 3]);
    assert_eq!(pixels(&png(1, 1, ColorType::Rgba, &wide(&[0, 0xFFFF, 0, 0x3300]), 1)), [204, 255, 204]);
}

#[test]
fn resizing_gives_pillows_bytes() {
    let picture = png(5, 1, ColorType::Grayscale, &[0, 200, 30, 255, 90], 1);
    let reds = |width| Vec::from_iter(picture.resized([width, 1]).unwrap().into_iter().step_by(3));
    assert_eq!((reds(2), reds(8)), (vec![95, 150], vec![0, 88, 199, 66, 84, 251, 166, 78]));
}

#[test]
fn base64_may_be_wrapped_unpadded_or_made_for_addresses() {
    let picture = Picture::new(noise(9, 7, 1)).unwrap();
    let text = picture.to_base64();
    let wrapped = format!("{}\r\n{}\n", &text[..76], &text[76..]);
    for spelling in [&text, &wrapped, &text.replace('=', "").replace('+', "-").replace('/', "_")] {
        assert_eq!(Picture::from_base64(spelling).as_ref(), Ok(&picture));
    }
    assert_eq!(Picture::from_base64("no, it is not"), Err(PictureError::Base64));
}

fn chat(template: &str, most_tokens: usize) -> Chat {
    let mut metadata = crate::with_specials(&PICTURE_TOKENS);
    metadata.insert("tokenizer.chat_template", template);
    let engine = Scripted::new(512, |_| 0).seeing(most_tokens, |_| ()).start(&Scheduling::default()).unwrap();
    Chat::new(engine, Language::new(&metadata).unwrap())
}

fn prompt(chat: &Chat, messages: Vec<Message>) -> Result<Prompt, Error> {
    Ok(chat.prompts(&[Request::new(Conversation::new(messages))])?.remove(0))
}

fn columns(count: u32) -> Picture {
    Picture::new(noise(32 * count, 32, 0)).unwrap()
}

#[test]
fn placeholders_stand_where_pictures_do_and_nowhere_else() {
    let [start, pad, end] = PICTURE_TOKENS;
    let mut message = Message::new(Role::User, format!("é{start}{pad}")).with_pictures([columns(2)]);
    message.push_picture(columns(1));
    message.content += end;
    for (template, sign) in [(TEMPLATE, ""), (TAKES_PARTS, "#")] {
        let chat = chat(template, 9);
        let (Prompt { tokens, pictures, .. }, tokenizer) =
            (prompt(&chat, vec![message.clone()]).unwrap(), chat.language().tokenizer());
        let text = tokenizer.decode(&tokens);
        assert!(
            text.contains(&format!("{sign}{start}{pad}{pad}{end}é{start}{pad}{sign}{start}{pad}{end}{end}")),
            "{text}"
        );
        let places =
            |spelling| Vec::from_iter((0..tokens.len()).filter(|&at| Some(tokens[at]) == tokenizer.special(spelling)));
        assert_eq!(places(pad), Vec::from_iter(pictures.iter().flat_map(|picture| picture.start..picture.end())));
        assert_eq!([start, pad, end].map(|spelling| places(spelling).len()), [2, 3, 2]);
    }
}

#[test]
fn pictures_follow_their_results_into_the_order_of_the_calls() {
    let call = |id: &str| ToolCall { id: id.into(), name: "f".into(), arguments: Default::default() };
    let result = |id: &str, count| Message::tool_result(Some(id.into()), "").with_pictures([columns(count)]);
    let calling = Message { calls: vec![call("a"), call("b")], ..Message::new(Role::Assistant, "") };
    let messages = vec![Message::new(Role::User, "?"), calling, result("b", 3), result("a", 2)];
    let pictures = prompt(&chat(TEMPLATE, 9), messages).unwrap().pictures;
    assert_eq!(Vec::from_iter(pictures.iter().map(|picture| picture.grid.columns)), [2, 3]);
}

#[test]
fn a_picture_is_never_dropped_in_silence() {
    let shown = |role, count| vec![Message::new(role, "").with_pictures(vec![columns(1); count])];
    let cut = Picture::new(noise(32, 32, 0)[..999].to_vec()).unwrap();
    for (template, most_tokens, messages, cause) in [
        (TEMPLATE, 0, shown(Role::User, 1), "mmproj"),
        (TEMPLATE, 9, shown(Role::System, 1), "only a user's"),
        (TEMPLATE, 9, shown(Role::User, Picture::MOST_COUNT + 1), "limit of 2000"),
        ("{{ messages | length }}", 9, shown(Role::User, 1), "no place"),
        (TEMPLATE, 9, vec![Message::new(Role::User, "").with_pictures([cut])], "damaged"),
    ] {
        let refusal = prompt(&chat(template, most_tokens), messages).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
