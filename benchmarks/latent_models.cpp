// The models of latent_models.py, for TMB.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_STRING(model);
  PARAMETER_VECTOR(theta);
  PARAMETER_VECTOR(u);
  Type total = 0;
  if (model == "population") {
    DATA_VECTOR(y);
    Type rate = exp(theta(0)), scale = exp(theta(2));
    for (int t = 1; t < u.size(); t++)
      total -= dnorm(u(t), u(t - 1) + rate * (1 - exp(u(t - 1) - theta(1))), scale, true);
    for (int t = 0; t < u.size(); t++) total -= y(t) * u(t) - exp(u(t)) - lgamma(y(t) + 1);
  } else if (model == "crossed") {
    DATA_VECTOR(y); DATA_MATRIX(x); DATA_IVECTOR(a); DATA_IVECTOR(b); DATA_INTEGER(first);
    vector<Type> beta = theta.head(5), fixed = x * beta;
    Type scales[2] = {exp(theta(5)), exp(theta(6))};
    for (int i = 0; i < u.size(); i++) total -= dnorm(u(i), Type(0), scales[i >= first], true);
    for (int i = 0; i < y.size(); i++) {
      Type eta = fixed(i) + u(a(i)) + u(first + b(i));
      total -= y(i) * eta - exp(eta) - lgamma(y(i) + 1);
    }
  } else if (model == "field") {
    DATA_VECTOR(y); DATA_INTEGER(side); DATA_VECTOR(eigenvalues);
    Type tau = exp(theta(1)), kappa2 = exp(theta(2));
    for (int i = 0; i < u.size(); i++) {
      Type noise = (kappa2 + 4) * u(i), eta = theta(0) + u(i);
      if (i >= side) noise -= u(i - side);
      if (i + side < u.size()) noise -= u(i + side);
      if (i % side) noise -= u(i - 1);
      if ((i + 1) % side) noise -= u(i + 1);
      total -= dnorm(tau * noise, Type(0), Type(1), true) + log(tau * (kappa2 + eigenvalues(i)));
      total -= y(i) * eta - exp(eta) - lgamma(y(i) + 1);
    }
  } else {
    DATA_MATRIX(y);
    Type rho = invlogit(theta(9));
    matrix<Type> correlation(3, 3);
    correlation.fill(rho);
    correlation.diagonal().fill(Type(1));
    density::MVNORM_t<Type> returns(correlation);
    vector<Type> phi = tanh(vector<Type>(theta.head(3))), sigma = exp(vector<Type>(theta.segment(3, 3))), z(3);
    for (int t = 0; t < y.rows(); t++) {
      for (int k = 0; k < 3; k++) {
        Type h = u(3 * t + k);
        if (t) total -= dnorm(h, phi(k) * u(3 * t - 3 + k), sigma(k), true);
        else total -= dnorm(h, Type(0), sigma(k) / sqrt(1 - phi(k) * phi(k)), true);
        z(k) = y(t, k) * exp(-(theta(6 + k) + h) / 2);
        total += (theta(6 + k) + h) / 2;
      }
      total += returns(z);
    }
  }
  return total;
}
