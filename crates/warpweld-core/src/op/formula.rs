//! Expressions over rows, traced from Rust closures.
//!
//! A closure runs once, on [`Expr`]s that record what is done to them. The result is a [`Formula`],
//! which a GPU turns into one kernel and a CPU runs a vector at a time. Its numbers are kept apart
//! as *constants*, so a new eps or factor is the same formula, and compiles nothing.

use std::cell::{Cell, RefCell};
use std::f64::consts::{FRAC_1_SQRT_2, PI};
use std::ops;

use arrayvec::ArrayVec;

use super::MOST_OUTPUTS;
use crate::{Result, ensure};

/// The most steps in a formula. A set of them is the bits of a `u64`.
pub const MOST_NODES: usize = 64;
/// The most inputs of a formula.
pub const MOST_INPUTS: usize = 4;
/// The most numbers in a formula.
pub const MOST_CONSTANTS: usize = 16;

/// For `z ≥ 0` and `t = 2 / (2 + z)`, `erfc(z) = t · exp(P(t) − z²)` to one part in 10⁶. These are
/// the coefficients of `P`, the highest first, from a minimax fit over `0 ≤ z ≤ 10`.
pub const ERFC_POLYNOMIAL: [f32; 8] = [
    -0.183_663_07,
    0.733_998_95,
    -0.970_135_15,
    0.320_924_97,
    -0.024_189_437,
    0.389_259,
    0.999_327_6,
    -1.265_523_6,
];

/// The numbers that a formula's [`Node::Constant`]s stand for.
pub type Constants = ArrayVec<f64, MOST_CONSTANTS>;

/// A function of one value. Each is the [`Expr`] method or operator of that name.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Sqrt,
    Rsqrt,
    Exp,
    Ln,
    Sigmoid,
    Erfc,
}

/// A function of two values. Each is the [`Expr`] method or operator of that name.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Below,
}

/// One step of a formula. Its operands are earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An element of this input.
    Input(u8),
    /// This one of the [`Constants`].
    Constant(u8),
    /// A function of one step.
    Unary(Unary, u8),
    /// A function of two.
    Binary(Binary, u8, u8),
    /// A step's mean over the row.
    Mean(u8),
}

/// What is computed for each element of a row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    nodes: ArrayVec<Node, MOST_NODES>,
    outputs: ArrayVec<u8, MOST_OUTPUTS>,
}

impl Formula {
    /// Runs `body` on its inputs, and records how it gets to its outputs.
    pub fn trace<const INPUTS: usize, const OUTPUTS: usize>(
        op: &'static str,
        body: impl for<'a> FnOnce([Expr<'a>; INPUTS]) -> [Expr<'a>; OUTPUTS],
    ) -> Result<(Self, Constants)> {
        const {
            assert!(INPUTS >= 1 && INPUTS <= MOST_INPUTS, "a formula has one to four inputs");
            assert!(OUTPUTS >= 1 && OUTPUTS <= MOST_OUTPUTS, "a formula has one or two outputs");
        }
        let tape = Tape::default();
        let outputs = body(std::array::from_fn(|input| tape.push(Node::Input(input as u8))));
        let outputs = outputs.iter().map(|output| output.index).collect();
        ensure!(
            !tape.overflowed.get(),
            op,
            "an expression has at most {MOST_NODES} steps and {MOST_CONSTANTS} numbers"
        );
        Ok((Self { nodes: tape.nodes.take(), outputs }, tape.constants.take()))
    }

    /// Its steps, in order. The first are its inputs.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The step that gives each output.
    pub fn outputs(&self) -> &[u8] {
        &self.outputs
    }

    /// Each step that is a mean, in order, with the step that it is the mean of.
    pub fn means(&self) -> impl Iterator<Item = (u8, u8)> {
        (0..).zip(&self.nodes).filter_map(|(index, node)| match *node {
            Node::Mean(of) => Some((index, of)),
            _ => None,
        })
    }

    /// The set of steps that `roots` are computed from once the means are known, with `roots`.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = u8>) -> u64 {
        let roots = roots.into_iter().fold(0, |set, root| set | 1 << root);
        self.nodes.iter().enumerate().rfold(roots, |set: u64, (index, node)| {
            if set >> index & 1 != 0 { set | node.operands() } else { set }
        })
    }

    /// The set of steps that differ between the elements of a row.
    pub fn varying(&self) -> u64 {
        self.nodes.iter().enumerate().fold(0, |set, (index, node)| {
            set | u64::from(matches!(node, Node::Input(_)) || set & node.operands() != 0) << index
        })
    }
}

impl Node {
    /// The set of steps whose value at the same element this one reads.
    fn operands(self) -> u64 {
        match self {
            Self::Unary(_, a) => 1 << a,
            Self::Binary(_, a, b) => 1 << a | 1 << b,
            Self::Input(_) | Self::Constant(_) | Self::Mean(_) => 0,
        }
    }
}

/// A formula while it is traced.
#[derive(Default)]
struct Tape<'a> {
    nodes: RefCell<ArrayVec<Node, MOST_NODES>>,
    constants: RefCell<Constants>,
    overflowed: Cell<bool>,
    /// Makes `'a` exact, so that one trace's [`Expr`]s cannot be used in another.
    brand: std::marker::PhantomData<Cell<&'a ()>>,
}

impl<'a> Tape<'a> {
    fn push(&'a self, node: Node) -> Expr<'a> {
        Expr { tape: self, index: self.append(&self.nodes, node) }
    }

    fn append<T, const N: usize>(&self, list: &RefCell<ArrayVec<T, N>>, item: T) -> u8 {
        let mut list = list.borrow_mut();
        if list.try_push(item).is_err() {
            self.overflowed.set(true);
        }
        list.len() as u8 - 1
    }
}

/// A value at each element of a row, while a closure is traced. Arithmetic works on it, with an
/// `f64` on either side.
#[derive(Clone, Copy)]
pub struct Expr<'a> {
    tape: &'a Tape<'a>,
    index: u8,
}

/// An [`Expr`] or an `f64`.
pub trait Term<'a> {
    #[doc(hidden)]
    fn beside(self, other: Expr<'a>) -> Expr<'a>;
}

impl<'a> Term<'a> for Expr<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'a> Term<'a> for f64 {
    fn beside(self, Expr { tape, .. }: Expr<'a>) -> Expr<'a> {
        tape.push(Node::Constant(tape.append(&tape.constants, self)))
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($($other:ident)?) = $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(self $(, $other: impl Term<'a>)?) -> Self {
            functions!(@apply self, $function $(, $other)?)
        }
    )*};
    (@apply $a:ident, $function:ident) => { $a.tape.push(Node::Unary(Unary::$function, $a.index)) };
    (@apply $a:ident, $function:ident, $b:ident) => { $a.binary(Binary::$function, $b) };
}

impl<'a> Expr<'a> {
    functions! {
        /// `|x|`.
        abs() = Abs;
        /// `√x`.
        sqrt() = Sqrt;
        /// `1 / √x`.
        rsqrt() = Rsqrt;
        /// `eˣ`.
        exp() = Exp;
        /// The natural logarithm. It does not take f64.
        ln() = Ln;
        /// `σ(x) = 1 / (1 + e⁻ˣ)`.
        sigmoid() = Sigmoid;
        /// `1 − erf(x)`, to one part in 10⁶. It does not take f64.
        erfc() = Erfc;
        /// The smaller of the two. If one is NaN, the other.
        min(other) = Min;
        /// The larger of the two. If one is NaN, the other.
        max(other) = Max;
        /// 1 where `self < other`, and 0 elsewhere.
        below(other) = Below;
    }

    fn binary(self, function: Binary, other: impl Term<'a>) -> Self {
        self.tape.push(Node::Binary(function, self.index, other.beside(self).index))
    }

    /// The mean over the row, which is the last axis.
    pub fn mean(self) -> Self {
        self.tape.push(Node::Mean(self.index))
    }

    /// `x²`.
    pub fn square(self) -> Self {
        self * self
    }

    /// The hyperbolic tangent, to about 10⁻⁷.
    pub fn tanh(self) -> Self {
        let (up, down) = ((self + self).sigmoid(), (-self - self).sigmoid());
        up - down
    }

    /// `x · σ(x)`.
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// `½x (1 + erf(x / √2))`.
    pub fn gelu(self) -> Self {
        self * 0.5 * (self * -FRAC_1_SQRT_2).erfc()
    }

    /// `½x (1 + tanh(√(2 / π) (x + 0.044715 x³)))`.
    pub fn gelu_tanh(self) -> Self {
        let slope = 2.0 * (2.0 / PI).sqrt();
        self * (self * (self.square() * (slope * 0.044715) + slope)).sigmoid()
    }

    /// `1 / √(mean(x²) + eps)`.
    pub fn inverse_rms(self, eps: f64) -> Self {
        (self.square().mean() + eps).rsqrt()
    }

    /// `x / √(mean(x²) + eps)`.
    pub fn rms_normed(self, eps: f64) -> Self {
        self * self.inverse_rms(eps)
    }

    /// `x − mean(x)`, good to its last bits even where the mean is far larger.
    pub fn centred(self) -> Self {
        // The mean of values far from zero is coarsely rounded. A second one takes out what is left.
        let roughly = self - self.mean();
        roughly - roughly.mean()
    }
}

impl ops::Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        functions!(@apply self, Neg)
    }
}

macro_rules! operators {
    ($($function:ident::$method:ident),*) => {$(
        impl<'a, T: Term<'a>> ops::$function<T> for Expr<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$function, other)
            }
        }

        impl<'a> ops::$function<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                self.beside(other).binary(Binary::$function, other)
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);
