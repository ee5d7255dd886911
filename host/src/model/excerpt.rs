//! Quoting outside text in messages.

pub fn excerpt(text: &str, letters: usize) -> String {
    let words = text.split(|letter: char| letter.is_whitespace() || letter.is_control());
    let mut line =
        words.filter(|word| !word.is_empty()).flat_map(|word| [" ", word]).skip(1).flat_map(str::chars);
    let mut excerpt: String = line.by_ref().take(letters).collect();
    excerpt.extend(line.next().map(|_| '…'));
    excerpt
}
