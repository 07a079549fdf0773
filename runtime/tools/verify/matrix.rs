//! The little linear algebra that the float64 model needs.

/// A row-major matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { rows, cols, values: vec![0.0; rows * cols] }
    }

    pub fn from_fn(rows: usize, cols: usize, mut element: impl FnMut(usize, usize) -> f64) -> Self {
        let places = (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col)));
        Self { rows, cols, values: places.map(|(row, col)| element(row, col)).collect() }
    }

    pub fn from_f32(cols: usize, values: &[f32]) -> Self {
        Self { rows: values.len() / cols, cols, values: values.iter().map(|&value| value.into()).collect() }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values.iter().map(|&value| value as f32).collect()
    }

    pub fn at(&self, row: usize, col: usize) -> f64 {
        self.values[row * self.cols + col]
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.values[row * self.cols..][..self.cols]
    }

    /// A matrix of the same shape.
    pub fn like(&self, element: impl FnMut(usize, usize) -> f64) -> Self {
        Self::from_fn(self.rows, self.cols, element)
    }

    pub fn map(mut self, f: impl Fn(f64) -> f64) -> Self {
        self.values.iter_mut().for_each(|value| *value = f(*value));
        self
    }

    /// One row.
    pub fn column_sums(&self) -> Self {
        let mut sums = Self::zeros(1, self.cols);
        (0..self.rows).for_each(|row| add_scaled(&mut sums.values, 1.0, self.row(row)));
        sums
    }

    /// `self * other^T`: a linear layer.
    pub fn times_transposed(&self, other: &Self) -> Self {
        gemm((self, false), (other, true))
    }

    /// `self * other`: its input's gradient.
    pub fn times(&self, other: &Self) -> Self {
        gemm((self, false), (other, false))
    }

    /// `self^T * other`: its weight's gradient.
    pub fn transposed_times(&self, other: &Self) -> Self {
        gemm((self, true), (other, false))
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn add_scaled(sums: &mut [f64], scale: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}

/// Each factor comes with whether it is transposed.
fn gemm(a: (&Matrix, bool), b: (&Matrix, bool)) -> Matrix {
    let shape = |(matrix, transposed): (&Matrix, bool)| {
        let Matrix { rows, cols, ref values } = *matrix;
        assert_eq!(values.len(), rows * cols);
        if transposed { (cols, rows, 1, cols as isize) } else { (rows, cols, cols as isize, 1) }
    };
    let (m, k, a_down, a_across) = shape(a);
    let (terms, n, b_down, b_across) = shape(b);
    assert_eq!(k, terms);
    let mut out = Matrix::zeros(m, n);
    let a = a.0.values.as_ptr();
    let b = b.0.values.as_ptr();
    let to = out.values.as_mut_ptr();
    // SAFETY: the strides are those of an m x k, a k x n and an m x n matrix, whose lengths were checked.
    unsafe {
        matrixmultiply::dgemm(m, k, n, 1.0, a, a_down, a_across, b, b_down, b_across, 0.0, to, n as isize, 1)
    };
    out
}
